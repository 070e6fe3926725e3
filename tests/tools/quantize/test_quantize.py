"""The model that `quantize` writes: its form, its values, and its report."""

import collections

import numpy as np
import onnx
import onnxruntime
import pytest

import stepwell
from stepwell.tools.quantize.float_graph import FloatGraph
from support.models import Case, graph
from support.reference import assert_agree, expected_outputs

INPUTS = """float[1,3,8,8] x, float[8,3,3,3] w_stem, float[8] w_gain, float[8] w_shift,
    float[8] w_mean, float[8] w_pos_variance, float[8,8,1,1] w_mix, float[8] w_bias,
    float[16,2,2,2] w_up, float[4] w_pos_up, float[6,256] w_head, float[6] w_last,
    float[6,5] w_end"""
NODES = """
    [stem] a = Conv <pads = [1,1,1,1]> (x, w_stem)
    b = BatchNormalization (a, w_gain, w_shift, w_mean, w_pos_variance)
    c = Relu (b)
    pooled = MaxPool <kernel_shape = [2,2], strides = [2,2]> (c)
    [mix] d = Conv (pooled, w_mix, w_bias)
    e = Add (d, pooled)
    zero = Constant <value = float {0}> ()
    six = Constant <value = float {6}> ()
    clipped = Clip (e, zero, six)
    f = Concat <axis = 1> (clipped, pooled)
    [up] g = ConvTranspose <group = 2, strides = [2,2]> (f, w_up)
    h = BatchNormalization (g, w_pos_up, w_pos_up, w_pos_up, w_pos_up)
    i = Flatten (h)
    [head] j = Gemm <transB = 1> (i, w_head, w_last)
    [end] y = MatMul (j, w_end)"""


def network():
    return graph(INPUTS, NODES, "float[1,5] y, float[1,8,4,4] clipped", opset=12)


def samples(count=12, shape=(1, 3, 8, 8)):
    generator = np.random.default_rng(5)
    return [generator.standard_normal(shape, np.float32) for _ in range(count)]


def outputs_of(model, x):
    return expected_outputs(Case(model, {"x": x}, {}))


def decibels(exact, noisy):
    return 10 * np.log10(np.square(exact).sum() / np.square(np.subtract(exact, noisy)).sum())


def stored(model):
    return {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}


def sources(model, layer):
    """The constants of the DequantizeLinear that makes each of its inputs."""
    makers, constants = {n.output[0]: n for n in model.graph.node}, stored(model)
    (node,) = (each for each in model.graph.node if each.name == layer)
    return [
        [constants.get(each) for each in makers[name].input] if name in makers else None
        for name in node.input
    ]


@pytest.fixture(scope="module")
def quantized():
    return stepwell.quantize(network().model, iter(samples(8)), method="minmax")


def test_tidying_keeps_the_values_and_folds_batch_norm():
    tidy = FloatGraph(network().model)
    assert "BatchNormalization" not in {node.op_type for node in tidy.nodes}
    (x,) = samples(1)
    assert_agree(outputs_of(tidy.model(tidy.nodes), x), outputs_of(network().model, x))


def test_the_model_has_the_usual_form(quantized):
    model = quantized.model
    onnx.checker.check_model(model, full_check=True)
    assert not {"Relu", "Clip", "BatchNormalization"} & {node.op_type for node in model.graph.node}
    (_, scale, zero), (weights, scales, zeros), (bias, bias_scales, _) = sources(model, "mix")
    assert (zero.dtype, weights.dtype, bias.dtype) == (np.uint8, np.int8, np.int32)
    assert zero == 0 and not zeros.any()
    assert np.abs(weights).max(axis=(1, 2, 3)).tolist() == [127] * 8
    np.testing.assert_array_equal(bias_scales, scales * scale)
    rounders = {n.name: n.input[1:] for n in model.graph.node if n.op_type == "QuantizeLinear"}
    assert rounders["pooled_QuantizeLinear"] == rounders["c_QuantizeLinear"]
    assert rounders["i_QuantizeLinear"] == rounders["h_QuantizeLinear"]
    assert "y_QuantizeLinear" not in rounders


def test_onnxruntime_runs_it_on_integer_kernels(quantized, tmp_path):
    counts = kernels_in_onnxruntime(quantized.model, tmp_path)
    assert [counts[name] for name in ("QLinearConv", "QLinearAdd", "QGemm")] == [2, 1, 1]
    dense = graph(
        "float[2,3,4] x, float[4,5] w_a, float[5] w_b", "a = MatMul (x, w_a) y = Add (a, w_b)"
    )
    model = stepwell.quantize(dense.model, [dense.feeds]).model
    assert kernels_in_onnxruntime(model, tmp_path)["QLinearMatMul"] == 1


def kernels_in_onnxruntime(model, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    return collections.Counter(node.op_type for node in nodes)


def test_the_reported_noise_is_what_onnxruntime_measures(quantized):
    for name in "y", "clipped":
        exact, noisy = (
            [outputs_of(model, x)[name] for x in samples(8)]
            for model in (network().model, quantized.model)
        )
        assert decibels(exact, noisy) > 20
        assert quantized.output_snr[name] == pytest.approx(decibels(exact, noisy), abs=1)
    assert [layer.name for layer in quantized.layers] == ["stem", "mix", "up", "head", "end"]


def test_named_layers_stay_in_float(quantized):
    kept = stepwell.quantize(network().model, profile=quantized.profile, keep_float=["stem", "*d"])
    assert [layer.name for layer in kept.layers if layer.is_quantized] == ["mix", "up"]
    np.testing.assert_array_equal(stored(kept.model)["w_head"], network().weights["w_head"])
    (x,) = samples(1)
    assert decibels(outputs_of(network().model, x)["y"], outputs_of(kept.model, x)["y"]) > 20
    with pytest.raises(
        stepwell.UsageError, match=r"no layer is named 'stm'.*The nearest are 'stem'"
    ):
        stepwell.quantize(network().model, profile=quantized.profile, keep_float="stm")


def test_the_worst_layer_is_the_one_whose_input_has_an_outlier():
    case = graph(
        "float[4,8] x, float[8,8] w_a, float[8,8] w_b",
        """[good] a = MatMul (x, w_a)
        gain = Constant <value = float[8] {300,1,1,1,1,1,1,1}> ()
        b = Mul (a, gain)
        [bad] y = MatMul (b, w_b)""",
    )
    weights = case.weights["w_b"] * np.float32([[0], *[[1]] * 7])
    case.model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(weights, "w_b"))
    result = stepwell.quantize(case.model, samples(4, (4, 8)), keep_worst=1)
    good, bad = result.layers
    assert good.is_quantized and not bad.is_quantized
    assert bad.snr < 10 and good.snr > 35 and result.output_snr["y"] > 35


@pytest.mark.parametrize("value", [0, 3, -3, 1e-30])
def test_constant_tensors_and_dead_filters_get_usable_scales(value):
    case = graph(
        "float[1,2,2,2] x",
        """w = Constant <value = float[3,2,1,1] {0,0,1e-20,0,1,2}> ()
        b = Constant <value = float[3] {0,5,-1}> ()
        y = Conv (x, w, b)""",
    )
    x = np.full((1, 2, 2, 2), value, np.float32)
    model = stepwell.quantize(case.model, [x]).model
    scales = [array for name, array in stored(model).items() if name.endswith("scale")]
    assert all(np.all(each >= np.finfo(np.float32).tiny) for each in scales)
    assert_agree(outputs_of(model, x), outputs_of(case.model, x), share=0.01)


def test_the_source_is_left_alone_and_open_shapes_stay_open():
    case = graph("float[N,4] x, float[4,3] w_a", "y = MatMul (x, w_a)", "float[N,3] y")
    before = case.model.SerializeToString()
    result = stepwell.quantize(case.model, [*samples(1, (9, 4)), {"x": samples(1, (2, 4))[0]}])
    assert case.model.SerializeToString() == before
    (x,) = samples(1, (5, 4))
    assert_agree(outputs_of(result.model, x), outputs_of(case.model, x), share=0.02)


def test_models_with_nothing_to_quantise_are_refused(quantized):
    with pytest.raises(stepwell.UnsupportedError, match="quantised already"):
        stepwell.quantize(quantized.model, samples(1))
    with pytest.raises(stepwell.UnsupportedError, match="nothing to quantise"):
        stepwell.quantize(graph("float[2] x", "y = Relu (x)").model, samples(1))


@pytest.mark.parametrize(
    ("shape", "weights", "layer"),
    [((2, 16, 3), [6, 8, 3], "Conv <group = 2>"), ((2, 16), [16, 6], "Gemm")],
)
def test_the_bias_takes_back_the_shift_that_rounded_weights_make(shape, weights, layer):
    case = graph(f"float{list(shape)} x, float{weights} w_a", f"[only] y = {layer} (x, w_a)")
    means = np.arange(16, dtype=np.float32).reshape(16, *[1] * (len(shape) - 2)) * 17
    x = np.broadcast_to(means, shape).copy()  # which lies on its grid
    model = stepwell.quantize(case.model, [x], method="minmax").model
    (node,) = (each for each in model.graph.node if each.name == "only")
    model.graph.output[0].name = node.output[0]
    error = np.abs(outputs_of(model, x)[node.output[0]] - outputs_of(case.model, x)["y"]).max()
    assert error < sources(model, "only")[2][1].max()


def test_a_model_over_2_gb_is_refused_before_its_weights_are_read():
    model = graph("float[1,4] x, float[4,4] w_", "y = MatMul (x, w_)").model
    model.graph.initializer[0].dims[:] = [4, 2**28]
    with pytest.raises(stepwell.UnsupportedError, match="under 2 GB"):
        stepwell.quantize(model, [np.zeros((1, 4), np.float32)])
