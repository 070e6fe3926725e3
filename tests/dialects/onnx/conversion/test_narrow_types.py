"""float16, bfloat16 and the smaller types. ml_dtypes is the reference of their conversions."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

import stepwell
from simulator.installing import simulated_gpu
from stepwell.dialects.ir.formats import FLOAT_FORMATS, INTEGER_FORMATS, POWER_OF_TWO, bit_width
from stepwell.tools.main import main
from support.models import constant, graph
from support.sweeps import runs_here

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SPECIALS = np.float32([0, -0.0, np.inf, -np.inf, 1e-45, 3.4e38, -3.4e38, 1e-38])


def code_of(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_value(dtype):
    return np.arange(1 << bit_width(dtype)).astype(f"u{dtype.itemsize}").view(dtype)


def hard_floats(dtype):
    """Every value, every tie between two, and the float32 on each side of the ties."""
    values = np.unique(every_value(dtype).astype(np.float32))
    values = values[np.isfinite(values)].astype(np.float64)
    beyond = values[-1] + (values[-1] - values[-2]) / 2
    ties = np.float32([*(values[1:] + values[:-1]) / 2, beyond, -beyond])
    near = [np.nextafter(ties, np.float32(way)) for way in (np.inf, -np.inf)]
    nan = np.float32([np.nan] * (FLOAT_FORMATS[dtype].nan is not None))
    return np.concatenate([np.float32(values), ties, *near, SPECIALS, nan])


def casts():
    """Arrays, the attributes of a Cast of each, and what it must give."""
    for dtype in *FLOAT_FORMATS, *INTEGER_FORMATS, POWER_OF_TWO:
        yield every_value(dtype), {}, every_value(dtype).astype(np.float32)
    for dtype in FLOAT_FORMATS:
        floats, largest = hard_floats(dtype), float(ml_dtypes.finfo(dtype).max)
        yield floats, {"saturate": 0}, floats.astype(dtype)
        if dtype.itemsize == 1:
            yield floats, {}, floats.clip(-largest, largest).astype(dtype)
    for dtype in INTEGER_FORMATS:
        integers, mask = np.arange(-20, 20, dtype=np.int32), (1 << bit_width(dtype)) - 1
        yield integers, {}, (integers & mask).astype(np.uint8).view(dtype)
    # Through the nearest float32, each of these would land on a tie and be rounded down.
    yield np.float64([1 + 2**-11 + 2**-40, 1e300]), {}, np.float16([1 + 2**-10, np.inf])
    yield np.int32([2**30 + 2**22 + 1]), {}, np.array([2**30 + 2**23], BFLOAT16)
    powers = np.float32([0, 1, 1.25, 1.5, 2.0**-127 * 1.25, 3e38, np.nan])
    for mode, saturate, codes in [
        ("up", 1, [0, 127, 128, 128, 1, 254, 255]),
        ("down", 1, [0, 127, 127, 127, 0, 254, 255]),
        ("nearest", 0, [255, 127, 127, 128, 0, 255, 255]),
    ]:
        yield powers, {"round_mode": mode, "saturate": saturate}, np.uint8(codes).view(POWER_OF_TWO)


@pytest.fixture(scope="module")
def every_cast():
    with np.errstate(all="ignore"):
        listed = list(casts())
    make = onnx.helper
    nodes, inputs, outputs = [], [], []
    for n, (array, attributes, wanted) in enumerate(listed):
        to = code_of(wanted.dtype)
        nodes.append(make.make_node("Cast", [f"x{n}"], [f"y{n}"], to=to, **attributes))
        inputs.append(make.make_tensor_value_info(f"x{n}", code_of(array.dtype), array.shape))
        outputs.append(make.make_tensor_value_info(f"y{n}", to, array.shape))
    model = make.make_model(make.make_graph(nodes, "casts", inputs, outputs))
    return model, {f"x{n}": each[0] for n, each in enumerate(listed)}, [e[2] for e in listed]


def assert_same_bits(outputs, expected):
    for got, wanted in zip(outputs.values(), expected, strict=True):
        assert got.dtype == wanted.dtype
        with np.errstate(invalid="ignore"):
            is_nan = np.isnan(wanted.astype(np.float32))
            assert np.isnan(got.astype(np.float32)[is_nan]).all()
        bits = f"u{got.itemsize}"
        np.testing.assert_array_equal(
            got.view(bits)[~is_nan], wanted.view(bits)[~is_nan], got.dtype.name
        )


@pytest.mark.parametrize(
    ("target", "level"), [("cpu", 0), ("cpu", 4), ("cpu:x86-64-v2", 1), ("cpu:x86-64-v2", 3)]
)
def test_every_conversion_is_exact(every_cast, target, level):
    if not runs_here(target):
        pytest.skip(f"this machine cannot run {target}")
    model, feeds, expected = every_cast
    assert_same_bits(stepwell.compile(model, target, level).run(feeds), expected)


def test_every_conversion_on_a_gpu(every_cast):
    model, feeds, expected = every_cast
    with simulated_gpu():
        assert_same_bits(stepwell.compile(model, "cuda").run(feeds), expected)


def network(element):
    """Arithmetic, and elements that are only moved or chosen."""
    nodes = f"""c = Conv <pads = [1,1,1,1]> (x, w_)  r = Relu (c)  y = Softmax <axis = 1> (r)
        t = Transpose <perm = [0,3,2,1]> (x)  more = Greater (x, t)  z = Where (more, x, t)
        {constant("k", [3, 0])}  g = Gather (w_, k)  j = Concat <axis = 3> (x, t)"""
    return graph(f"{element}[1,8,8,8] x, {element}[8,8,3,3] w_", nodes, "y, z, g, j", opset=22)


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
@pytest.mark.parametrize("target", ["cpu:x86-64-v2", "cpu:x86-64-v3", "cpu:aarch64"])
def test_no_support_routine_is_called(element, target):
    for level in 0, 3:
        text = stepwell.emit(network(element).model, "asm", target, level)
        assert not re.findall(r"__(?:trunc|extend|gnu_)\w+", text)


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_a_network_computes_in_float32_and_rounds_its_outputs(element):
    case = network(element)
    x, w = case.feeds["x"], case.weights["w_"]
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(np.float64(x), [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    sums = np.einsum("nchwij,mcij->nmhw", windows, np.float64(w))
    powers, t = np.exp(sums.clip(0)), x.transpose(0, 3, 2, 1)

    def check(outputs):
        soft = np.float64(outputs.pop("y"))
        np.testing.assert_allclose(soft, powers / powers.sum(1, keepdims=True), 2**-8, 1e-7)
        assert_same_bits(outputs, [np.maximum(x, t), w[[3, 0]], np.concatenate([x, t], 3)])

    for level in 0, 1, 3:
        check(stepwell.compile(case.model, opt_level=level).run(case.feeds))
    with simulated_gpu():
        check(stepwell.compile(case.model, "cuda").run(case.feeds))


def on_each_target(model, feeds):
    for level in 0, 3:
        yield stepwell.compile(model, opt_level=level).run(feeds)
    with simulated_gpu():
        yield stepwell.compile(model, "cuda").run(feeds)


def test_a_float16_layer_norm_in_single_operators_bears_large_deviations():
    nodes = """m = ReduceMean <axes = [-1]> (x)  d = Sub (x, m)  s = Mul (d, d)
        v = ReduceMean <axes = [-1]> (s)  r = Sqrt (v)  y = Div (d, r)"""
    case = graph("float16[4,96] x", nodes, opset=17)
    wide = np.float64(x := case.feeds["x"] * 300)
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    for outputs in on_each_target(case.model, {"x": x}):
        np.testing.assert_allclose(outputs["y"], expected, 2**-10, 1e-6)


@pytest.mark.parametrize(("element", "step"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_only_casts_subgraphs_and_outputs_round(element, step):
    """The square of 1 + step is 1 + 2 step + step ** 2, and a rounding loses the last term."""
    code = onnx.TensorProto.DataType.Value(element.upper())
    branch = f"b () => ({element}[2] u) {{ u = Identity (s) }}"
    nodes = f"""s = Mul (x, x)  direct = Sub (s, near)  single = Cast <to = 1> (s)
        {constant("k", [1, 2])}  j = Concat <axis = 0> (s, x)  t = Transpose (j)  g = Gather (t, k)
        w = Where (first, g, s)  moved = Sub (w, near)
        c = Cast <to = {code}> (s)  cast = Sub (c, near)
        n = Cast <to = {code}> (single)  narrowed = Sub (n, near)
        i = If (flag) <then_branch = {branch}, else_branch = {branch}>  chosen = Sub (i, near)"""
    inputs = f"{element}[2] x, {element}[2] near, bool[2] first, bool flag"
    case = graph(inputs, nodes, "s, direct, single, moved, cast, narrowed, chosen", opset=22)
    dtype, near = case.feeds["x"].dtype, 1 + 2 * step
    feeds = {"x": np.full(2, 1 + step, dtype), "near": np.full(2, near, dtype)}
    feeds |= {"first": np.array([True, False]), "flag": np.array(True)}
    expected = [near, step**2, near + step**2, step**2, 0, 0, 0]
    for outputs in on_each_target(case.model, feeds):
        assert [np.float64(y).tolist() for y in outputs.values()] == [[y, y] for y in expected]


def test_float16_crosses_the_cuts_of_a_graph_unrounded():
    nodes = """s = Mul (x, x)  a = Abs (n)  r = Reshape (s, a)  b = Neg (n)  t = Reshape (s, b)
        u = Max (r, t)  y = Sqrt (u)"""
    model = stepwell.compile(graph("float16[4] x, int64[2] n", nodes, "y, s").model)
    outputs = model.run({"x": np.float16([300, 2, 3, 4]), "n": np.int64([-2, -2])})
    assert outputs["y"].tolist() == [[300, 2], [3, 4]]
    assert outputs["s"].tolist() == [np.inf, 4, 9, 16]


def test_quantisation_parameters_are_weights():
    case = graph(
        "float[4,6] x, float w_pos_scale, int8 w_zero",
        """q = QuantizeLinear (x, w_pos_scale, w_zero)
        y = DequantizeLinear (q, w_pos_scale, w_zero)""",
    )
    text, scale = stepwell.emit(case.model, "imported"), case.weights["w_pos_scale"]
    assert all(f'stepwell.weight = "{name}"' in text for name in case.weights)
    got = stepwell.compile(case.model).run(case.feeds)["y"]
    np.testing.assert_array_equal(got, np.rint(case.feeds["x"] / scale) * scale)


def test_files_hold_narrow_types_as_bytes(tmp_path, monkeypatch):
    """Inputs, outputs, and the weights beside saved IR."""
    nodes = "y = Mul (x, w_)  z = Transpose (w_small)"
    case = graph("bfloat16[4] x, bfloat16[4] w_, float8e5m2[2,3] w_small", nodes, "y, z", opset=23)
    monkeypatch.chdir(tmp_path)
    onnx.save(case.model, "m.onnx")
    np.save("x.npy", case.feeds["x"])
    assert main(["compile", "m.onnx", "--emit", "kernels", "-o", "m.mlir"]) == 0
    assert main(["run", "m.mlir", "--input", "x.npy", "--output", "y.npz", "--check"]) == 0
    expected = {"y": case.feeds["x"] * case.weights["w_"], "z": case.weights["w_small"].T}
    with np.load("y.npz") as saved:
        assert_same_bits(
            {n: saved[n].view(a.dtype) for n, a in expected.items()}, expected.values()
        )
