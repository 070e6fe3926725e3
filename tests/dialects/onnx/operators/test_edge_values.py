"""Scalars, empty tensors, and operators that ONNX's node cases cannot judge."""

import numpy as np
import pytest

import stepwell
from support.models import constant, graph


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("shape", ["", "[0]", "[2,0,3]"])
def test_scalars_and_empty_tensors_of_narrow_types(shape, level):
    nodes = """s = Add (x, x)  b = Cast <to = 16> (s)  total = ReduceSum <keepdims = 0> (b)
        q = QuantizeLinear (s, w_pos_scale, w_zero)
        y = DequantizeLinear (q, w_pos_scale, w_zero)"""
    inputs = f"float16{shape} x, float16 w_pos_scale, int8 w_zero"
    case = graph(inputs, nodes, "y, total", opset=23)
    twice, scale = case.feeds["x"] * 2, case.weights["w_pos_scale"]
    outputs = stepwell.compile(case.model, opt_level=level).run(case.feeds)
    np.testing.assert_array_equal(outputs["y"], np.rint(twice / scale) * scale, strict=True)
    assert float(outputs["total"]) == float(twice.astype(outputs["total"].dtype).sum())


@pytest.mark.parametrize("level", [0, 3])
def test_no_integer_division_traps(level):
    types = ["int8", "int16", "int32", "int64", "uint8", "uint64"]
    nodes = [f"{op}_{t} = {op} (a_{t}, b_{t})" for t in types for op in ("Div", "Mod")]
    inputs = ", ".join(f"{t}[9] a_{t}, {t}[9] b_{t}" for t in types)
    case = graph(inputs, "\n".join(nodes), ", ".join(node.split()[0] for node in nodes))
    model, feeds = stepwell.compile(case.model, opt_level=level), case.feeds
    for t in types[:4]:
        feeds[f"a_{t}"][:], feeds[f"b_{t}"][:] = np.iinfo(t).min, -1
    outputs = model.run(feeds)
    for t in types[:4]:
        assert (outputs[f"Div_{t}"] == np.iinfo(t).min).all() and not outputs[f"Mod_{t}"].any()
    for t in types:
        with pytest.raises(stepwell.InputError, match="divided by zero"):
            model.run(feeds | {f"b_{t}": np.zeros(9, t)})


def test_dropout_in_training_drops_its_share_and_scales_the_rest():
    nodes = """ratio = Constant <value = float {0.25}> ()  on = Constant <value = bool {1}> ()
        y, kept = Dropout <seed = 3> (x, ratio, on)"""
    case = graph("float[100,200] x", nodes, "y, kept")
    y, kept = stepwell.compile(case.model).run(case.feeds).values()
    assert abs(kept.mean() - 0.75) < 0.015  # five standard deviations
    np.testing.assert_allclose(y, case.feeds["x"] * kept / 0.75, rtol=1e-6)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_a_slice_with_a_negative_step_and_the_largest_end_reverses(end):
    """Data, a shape that is folded, and data whose end only a run tells."""
    nodes = f"""{constant("last", [-1])}  {constant("end", [end])}  {constant("step", [-2])}
        y = Slice (x, last, end, last, step)  fed = Slice (x, last, given, last, last)
        s = Shape (x)  turned = Slice (s, last, end, last, last)  z = Reshape (x, turned)"""
    case = graph("float[2,5] x, int64[1] given", nodes, "y, fed, z")
    x = case.feeds["x"]
    outputs = stepwell.compile(case.model).run({"x": x, "given": np.int64([end])})
    expected = x[:, ::-2], x[:, ::-1], x.reshape(5, 2)
    assert [each.tolist() for each in outputs.values()] == [each.tolist() for each in expected]


def test_the_default_of_a_float_attribute_is_a_float32_in_float64_too():
    model = stepwell.compile(graph("double[1] x", "y = LeakyRelu (x)").model)
    assert model.run({"x": np.float64([-1])})["y"].tolist() == [-float(np.float32(0.01))]
