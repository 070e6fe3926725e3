import numpy as np
import pytest

import stepwell
from support.models import graph
from support.passes import Text
from support.reference import assert_agree, check, expected_outputs

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BATCH, HIDDEN = 3, 10


def layer(operator, options="", steps=5, lengths=None, layout=0):
    """With every optional input, but for the lengths."""
    directions, width = 1 + ("bidirectional" in options), GATES[operator] * HIDDEN
    sides, states = ([BATCH, n] if layout else [n, BATCH] for n in (steps, directions))
    inputs = {
        "x": [*sides, 6],
        "w_in": [directions, width, 6],
        "w_again": [directions, width, HIDDEN],
        "w_bias": [directions, 2 * width],
        "h": [*states, HIDDEN],
    }
    if operator == "LSTM":
        inputs |= {"c": [*states, HIDDEN], "w_peep": [directions, 3 * HIDDEN]}
    names = list(inputs)
    names.insert(4, "lengths" if lengths else "")
    outputs = "y, last_h, last_c" if operator == "LSTM" else "y, last_h"
    listed = ", ".join(filter(None, [f"hidden_size = {HIDDEN}, layout = {layout}", options]))
    declared = [f"float{shape} {name}" for name, shape in inputs.items()]
    case = graph(
        ", ".join([*declared, f"int32[{BATCH}] lengths"]),
        f"{outputs} = {operator} <{listed}> ({', '.join(names)})",
        outputs,
    )
    case.feeds["lengths"] = np.array(lengths or [0] * BATCH, np.int32)
    return case


BOTH = 'direction = "bidirectional"'


@pytest.mark.parametrize(
    ("operator", "options", "lengths"),
    [
        ("RNN", f'{BOTH}, activations = ["LeakyRelu", "Softsign"], activation_alpha = [0.2]', None),
        ("RNN", 'direction = "reverse", clip = 0.7', [5, 0, 2]),
        ("GRU", f"{BOTH}, clip = 2.0", [1, 5, 3]),
        ("GRU", "linear_before_reset = 1", None),
        ("LSTM", f"{BOTH}, clip = 0.8", [4, 0, 5]),
        ("LSTM", "input_forget = 1", None),
        (
            "LSTM",
            f"""{BOTH}, activation_alpha = [0.3, 0.9, 0.5, 0.7, 0.1],
            activation_beta = [0.4, 0.6, 0.2], activations = [
                "HardSigmoid", "ScaledTanh", "Affine", "Sigmoid", "Elu", "ThresholdedRelu"]""",
            None,
        ),
    ],
)
def test_against_onnx_runtime(operator, options, lengths):
    check(layer(operator, options, lengths=lengths), [3])


def test_every_level():
    check(layer("LSTM", lengths=[2, 5, 3]), [0, 1, 2, 4])


def test_one_step_needs_no_loop():
    check(case := layer("GRU", steps=1), [3])
    assert "scf.for" not in stepwell.emit(case.model, "imported")


def test_layout_1_has_the_batch_first():
    plain, swapped = (layer("LSTM", BOTH, lengths=[3, 5, 1], layout=n) for n in (0, 1))
    del swapped.model.graph.initializer[:]
    swapped.model.graph.initializer.extend(plain.model.graph.initializer)
    feeds = {name: x.swapaxes(0, 1) if x.ndim > 1 else x for name, x in plain.feeds.items()}
    expected = {name: np.moveaxis(x, -2, 0) for name, x in expected_outputs(plain).items()}
    assert_agree(stepwell.compile(swapped.model).run(feeds), expected)


def test_the_input_is_projected_once_outside_the_loop():
    main = Text(stepwell.emit(layer("LSTM", steps=50).model, "kernels")).function("main").text
    outside, inside = map(Text, main.split("scf.for"))
    assert f"-> tensor<{50 * BATCH}x{4 * HIDDEN}xf32>" in outside
    assert outside.calls.count("contraction") == 1
    assert inside.calls == ["contraction", "map", "map"]


def test_a_length_beyond_the_sequence_is_reported():
    case = layer("RNN", lengths=[1, 6, 2])
    with pytest.raises(stepwell.StepwellError, match=r"\(RNN\): a length is outside \[0, 5\]"):
        stepwell.compile(case.model).run(case.feeds)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ('activations = ["Gelu", "Tanh"]', "activation 'Gelu' is not one of"),
        ('activations = ["Tanh"]', "needs 2 activations, not 1"),
        ('direction = "sideways"', "direction is 'sideways'"),
    ],
)
def test_a_malformed_layer_is_named(options, complaint):
    with pytest.raises(stepwell.StepwellError, match=complaint):
        stepwell.compile(layer("GRU", options).model)
