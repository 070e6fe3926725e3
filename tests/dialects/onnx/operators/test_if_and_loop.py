import numpy as np
import pytest

import stepwell
from support.control_flow import NESTED, branches, layers, loop, number
from support.models import Case, constant, graph
from support.reference import assert_agree, check, expected_outputs

DOUBLING = loop("float[] v", "float[] n", "n = Add (v, v)")
UNTIL_LARGE = f"""n = Add (v, v)  {number("bound", 100.0)}
    top = ReduceMax <keepdims = 0> (n)  more = Less (top, bound)"""


def check_feeds(case, *changes, level=3):
    """One compiled model, on the case's feeds with each of `changes` made."""
    model = stepwell.compile(case.model, opt_level=level)
    for change in changes:
        feeds = case.feeds | {name: np.array(value) for name, value in change.items()}
        assert_agree(model.run(feeds), expected_outputs(Case(case.model, feeds, {})), level)


def test_nested_branches_and_loops():
    check(NESTED, threads=2)


@pytest.mark.parametrize("trips", [1, 2, 7])
def test_a_counted_loop(trips):
    check(layers(trips), [3])


def test_a_loop_that_never_runs_keeps_its_states_and_has_no_rows():
    outputs = stepwell.compile((case := layers(0)).model).run(case.feeds)
    np.testing.assert_array_equal(outputs["y"], case.feeds["x"])
    assert outputs["rows"].shape == (0, 4, 32)


@pytest.mark.parametrize("level", [0, 3])
def test_conditions_and_trip_counts_of_the_run_need_no_cut(level):
    until_large = loop("float[] v", "float[] n", UNTIL_LARGE, stops=True)
    either = branches(
        "r = Relu (x)  s = Identity (x)",
        f"r = Identity (w_)  {constant('size', [3])}  s = ConstantOfShape (size)",
        "float[] r, float[] s",
    )
    case = graph(
        "float[3] x, float[3] w_, int64 m, bool c",
        f"""size_of_x = Abs (x)  {number("three", 3)}
            a = {DOUBLING} (m, , x)  b = {DOUBLING} (three, c, x)  d = {DOUBLING} (m, c, x)
            e = {until_large} (, c, size_of_x)  f = {until_large} (m, c, size_of_x)
            g, h = {either} (c)""",
        "a, b, d, e, f, g, h",
    )
    changes = [{"m": m, "c": c} for m in (-1, 0, 1, 4, 20) for c in (False, True)]
    check_feeds(case, *changes, level=level)
    assert "scf.while" in stepwell.emit(case.model, "imported")


def test_a_condition_known_at_import_picks_its_branch():
    either = branches("r = Relu (x)", "r = MatMul (x, x)")  # which these shapes do not allow
    nodes = f"n = Size (x)  {number('six', 6)}  c = Equal (n, six)  y = {either} (c)"
    case = graph("float[2,3] x", nodes)
    assert "scf.if" not in stepwell.emit(case.model, "imported")
    outputs = stepwell.compile(case.model).run(case.feeds)
    np.testing.assert_array_equal(outputs["y"], np.maximum(case.feeds["x"], 0))


def test_branches_may_differ_in_shape():
    either = branches("r = Concat <axis = 0> (x, x)", "r = Neg (x)")
    nodes = f"s = ReduceSum <keepdims = 0> (x)  c = Greater (s, t)  y = {either} (c)"
    limits = (np.float32(limit) for limit in (-99, 99, -98))
    check_feeds(graph("float[3] x, float t", nodes), *({"t": limit} for limit in limits))


def test_scan_outputs_are_as_long_as_the_run_makes_them():
    counted = loop("float[] v", "float[] n, float[] row", "n = Add (v, v)  row = Neg (v)")
    stopping = loop("float[] v", "float[] n, float[] row", f"{UNTIL_LARGE} row = Neg (v)", True)
    case = graph(
        "float[3] x, int64 m, bool c",
        f"""a, b = {counted} (m, c, x)  positive = Abs (x)
            d, e = {stopping} (m, c, positive)""",
        "a, b, d, e",
    )
    check_feeds(case, {"m": 2, "c": True}, {"m": 30, "c": True})


def test_a_loop_whose_shapes_change_is_unrolled():
    growing = loop(
        "float[] v",
        "float[] n, float total",
        f"""{constant("zero", [0])}  end = Unsqueeze (i, zero)  part = Slice (x, zero, end)
            n = Concat <axis = 0> (v, part)  total = ReduceSum <keepdims = 0> (n)""",
    )
    check(graph("float[5] x", f"{number('m', 4)}  y, z = {growing} (m, , x)", "y, z"), [3])


@pytest.mark.parametrize("level", [0, 3])
def test_only_what_runs_reports_a_bad_index(level):
    either = branches("[pick] r = Gather (x, at)", "r = ReduceMax <keepdims = 0> (x)")
    summing = loop("float[] v", "float[] n", "[walk] e = Gather (x, i)  n = Add (v, e)")
    case = graph(
        "float[3] x, int64 at, bool c, int64 m", f"s = {either} (c)  y = {summing} (m, , s)"
    )
    model = stepwell.compile(case.model, opt_level=level)

    def run(**given):
        return model.run(case.feeds | {name: np.array(value) for name, value in given.items()})

    x = case.feeds["x"]
    assert run(at=9, c=False, m=3)["y"] == pytest.approx(x.max() + x.sum())
    with pytest.raises(stepwell.StepwellError, match=r"/pick' \(Gather\): an index is outside"):
        run(at=9, c=True, m=0)
    with pytest.raises(stepwell.StepwellError, match=r"/walk' \(Gather\): an index is outside"):
        run(at=0, c=True, m=4)
    assert run(at=1, c=True, m=0)["y"] == x[1]


@pytest.mark.parametrize("outputs", ["y", "y, rows"])
def test_a_search_that_walks_off_the_end_stops_there(outputs):
    nodes = f"n = Gather (x, i)  row = Neg (n)  {number('zero', 0.0)}  more = Greater (n, zero)"
    search = loop("float[] v", "float[] n, float[] row", nodes, stops=True)
    case = graph("float[3] x, float start", f"{outputs} = {search} (, , start)", outputs)
    model = stepwell.compile(case.model)
    assert model.run(case.feeds | {"x": np.array([1, -2, 3], np.float32)})["y"] == -2
    with pytest.raises(stepwell.StepwellError, match="an index is outside"):
        model.run(case.feeds | {"x": np.ones(3, np.float32)})


def test_a_bad_constant_index_counts_only_in_a_branch_that_runs():
    either = branches(f"{number('at', 7)}  r = Gather (x, at)", "r = ReduceMax <keepdims = 0> (x)")
    case = graph("float[3] x, bool c", f"y = {either} (c)")
    check_feeds(case, {"c": False})
    with pytest.raises(stepwell.StepwellError, match="an index is outside"):
        stepwell.compile(case.model).run(case.feeds | {"c": np.array(True)})


def test_control_flow_on_weights_alone_and_on_a_weight_as_condition():
    either = branches("r = Add (x, grown)", "r = Sub (x, grown)")
    nodes = f"""{number("m", 3)}  grown = {DOUBLING} (m, , w_)
        top = ReduceMax <keepdims = 0> (grown)  c = Cast <to = 9> (top)
        v = {branches("r = Exp (w_)", "r = Neg (w_)")} (c)  u = {either} (c)  y = Mul (u, v)"""
    check(graph("float[4] x, float[4] w_", nodes), [1, 3])


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        (f"y = {branches('r = Neg (x)', 'r = Abs (x)')} (flags)", "must be one bool"),
        (f"y, z = {branches('r = Neg (x)', 'r = Abs (x)')} (c)", "the node's 2 outputs"),
        (f"y, z = {DOUBLING} (, c, x, x)", "must give a condition, each state"),
        (f"y = {loop('', 'float[] n', 'n = Neg (x)')} (, , x)", "takes 2 inputs"),
        (f"y = {loop('float[] v', 'float[] n', 'n = Neg (lost)')} (, , x)", "needs 'lost'"),
    ],
)
def test_a_malformed_node_is_named(nodes, complaint):
    case = graph("float[3] x, bool[2] flags, bool c", nodes)
    with pytest.raises(stepwell.StepwellError, match=complaint):
        stepwell.compile(case.model).run(case.feeds)
