"""Sharing layers must change nothing in the planned IR. An instrument makes passes see them all."""

import pytest

import stepwell
from stepwell.passes.layers import sharing
from stepwell.pipelines.driver.compilation import opened
from stepwell.pipelines.driver.settings import Settings
from stepwell.pipelines.driver.stages import print_module
from support.models import constant, graph
from support.open_sizes import check_sizes
from support.passes import FIXED_TARGET, STANDARD

DEPTH = 8
LAYER = """a{n} = MatMul (x{n}, w_a{n})  k{n} = Concat <axis = 0> (past{n}, a{n})
           m{n} = ReduceMax <keepdims = 0> (k{n}, rows)  g{n} = Mul (a{n}, m{n})
           h{n} = Mul (g{n}, gate)  t{n} = Tanh (h{n})  b{n} = MatMul (t{n}, w_b{n})
           x{next} = Add (x{n}, b{n})"""
ARGUMENTS = "float[8,16] w_a{n}, float[16,8] w_b{n}, float[P,16] past{n}"


def decoder(edits=(), outputs="", rows="N"):
    """`edits` are pairs of old and new text."""
    arguments = ", ".join(ARGUMENTS.format(n=n) for n in range(DEPTH))
    layers = "\n".join(LAYER.format(n=n, next=n + 1) for n in range(DEPTH))
    nodes = f"{constant('rows', [0])}  gate = Sigmoid (mask)  {layers}  y = Neg (x{DEPTH})"
    inputs = f"float[N,8] x0, float[N,1] mask, {arguments}".replace("[N", f"[{rows}")
    inputs = inputs if rows == "N" else inputs.replace("[P", "[3")
    for old, new in edits:
        assert old in nodes + inputs
        nodes, inputs = nodes.replace(old, new), inputs.replace(old, new)
    caches = ", ".join(f"k{n}" for n in reversed(range(DEPTH)))
    return graph(inputs, nodes, f"y, {caches}{outputs}")


def planned(case, pipeline):
    with opened(case.model, Settings(FIXED_TARGET, threads=1, pipeline=pipeline)) as compilation:
        compilation.plan()
        return print_module(compilation.module, located=True)


@pytest.fixture
def is_shared(monkeypatch):
    """Tells whether the copies were made from the template."""

    def check(case, compares=True):
        unrolled, unroll = [], sharing._unroll
        monkeypatch.setattr(sharing, "_unroll", lambda *given: unrolled.append(unroll(*given)))
        text = planned(case, STANDARD)
        assert not compares or text == planned(case, STANDARD.instrumented(stepwell.Instrument()))
        return bool(unrolled)

    return check


@pytest.mark.parametrize("rows", ["N", "5"])
def test_equal_layers_are_compiled_once(is_shared, rows):
    assert is_shared(decoder(rows=rows))


def test_each_layer_keeps_its_own_weights_and_cache():
    check_sizes(decoder(), [{"N": 3, "P": 2}])


def test_the_stack_ends_before_a_layer_that_differs(is_shared):
    assert is_shared(decoder([("Tanh (h6)", "Sin (h6)")]))


@pytest.mark.parametrize(
    "case",
    [
        {"edits": [("Tanh (h3)", "Sin (h3)")]},
        {"edits": [("Mul (g3, gate)", "Mul (g3, mask)")]},
        {"edits": [("w_b4", "b_input4")]},
        {"edits": [("MatMul (t7, w_b7)", "MatMul (t7, w_b2)")]},
        {"edits": [("Mul (g7, gate)", "Mul (g7, t2)")]},
        {"edits": [("Mul (g7, gate)", "Mul (g7, t4)")]},
        {"edits": [("y = Neg (x8)", "y = Sub (x8, x4)")]},
        {"outputs": ", t2"},
        {"outputs": ", t4"},
        {"outputs": "".join(f", x{n}" for n in range(1, DEPTH))},
    ],
)
def test_layers_that_are_not_interchangeable_stay(is_shared, case):
    assert not is_shared(decoder(**case), compares=False)


def test_layers_stay_where_passes_reach_across_their_ends(is_shared):
    """Images stay channels-last from one layer to the next."""
    layer = """a{n} = Conv (x{n}, w_a{n})  r{n} = Relu (a{n})
               b{n} = Conv (r{n}, w_b{n})  x{next} = Add (x{n}, b{n})"""
    weights = (f"float[8,8,1,1] w_{side}{n}" for side in "ab" for n in range(DEPTH))
    layers = "\n".join(layer.format(n=n, next=n + 1) for n in range(DEPTH))
    inputs = f"float[1,8,4,4] image, float[8,8,1,1] w_stem, {', '.join(weights)}"
    assert not is_shared(graph(inputs, f"x0 = Conv (image, w_stem)  {layers}", f"x{DEPTH}"))
