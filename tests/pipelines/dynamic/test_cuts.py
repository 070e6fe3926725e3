"""Cuts where they meet control flow, functions, checks and narrow types."""

import numpy as np
import onnx
import pytest

import stepwell
from support.models import Case, constant, graph, graph_text
from support.reference import assert_agree, expected_outputs


def check(source, *calls, **options):
    model = stepwell.compile(source, **options)
    for feeds in calls:
        assert_agree(model.run(feeds), expected_outputs(Case(source, feeds, {})))


def test_a_branch_that_cuts_and_captures():
    nodes = """early = Neg (x)  first = NonZero (x)
        y = If (flag) <
            then_branch = a () => (float[?] kept) {
                wanted = Less (early, x)  kept = Compress (early, wanted)
            },
            else_branch = b () => (float[?] same) { same = Abs (early) }>"""
    source = graph("float[4] x, bool flag", nodes, "y, first").model
    arrays = np.float32([1, -2, 0, 4]), np.float32([1, 2, 3, -4])
    check(source, *({"x": x, "flag": np.array(flag)} for x in arrays for flag in (True, False)))


def test_a_loop_that_cuts_in_every_trip():
    nodes = """y = Loop (trips, "", x) <body = b (int64 i, bool c, float[?] left) =>
            (bool d, float[?] rest) {
                d = Identity (c)  mean = ReduceMean (left)  above = Greater (left, mean)
                rest = Compress (left, above)
            }>"""
    source = graph("float[8] x, int64 trips", nodes).model
    x = np.float32([5, 1, 9, 3, 8, 2, 7, 4])
    calls = (x, 2), (x**4, 2), (x, 0), (x, 2)
    check(source, *({"x": each, "trips": np.array(trips)} for each, trips in calls))


def test_a_function_that_cuts_twice():
    function = """<domain: "custom", opset_import: ["" : 19]>
        Twice (v) => (w) { places = NonZero (v)  w = NonZero (places) }"""
    text = graph_text("float[N] x", "a = custom.Twice (x)  y = custom.Twice (a)") + function
    arrays = np.float32([1, 1, 0, 1]), np.float32([0, 1, 1, 1])
    check(onnx.parser.parse_model(text), *({"x": x} for x in arrays))


def test_a_fault_before_a_cut_stops_the_run():
    nodes = "n = Gather (table, i)  y = Tile (table, n)"
    model = stepwell.compile(graph("int64[2] table, int64[1] i", nodes).model)
    feeds = {"table": np.array([1, 2]), "i": np.array([1])}
    assert model.run(feeds)["y"].tolist() == [1, 2, 1, 2]
    with pytest.raises(stepwell.InputError, match=r"Gather.*an index is outside"):
        model.run(feeds | {"i": np.array([2])})


def test_every_kind_of_tensor_crosses_a_cut():
    nodes = f"""{constant("some", [1.5, 2.5])}  half = Cast <to = 10> (x)  flag = Cast <to = 9> (x)
        total = ReduceSum <keepdims = 0> (x)  same = Identity (x)  square = MatMul (w_, w_)
        bytes = Cast <to = 2> (x)  places = NonZero (x)
        back = Cast <to = 1> (half)  y = Where (flag, back, total)  z = Add (square, total)"""
    source = graph("float[N] x, float[80,80] w_", nodes, "some, same, bytes, places, y, z").model
    check(source, {"x": np.float32([200, 0, 0.5])}, {"x": np.float32([])})


def test_the_caller_owns_every_output():
    model = stepwell.compile(graph("float[2] x, float[2] w_", "y = NonZero (x)", "x, w_, y").model)
    feeds = {"x": np.float32([1, 2])}
    expected = {name: array.copy() for name, array in model.run(feeds).items()}
    for array in model.run(feeds).values():
        array[...] = 0
    assert_agree(model.run(feeds), expected)
