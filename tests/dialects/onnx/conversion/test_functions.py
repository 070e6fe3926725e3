"""Operators that ONNX or the model defines by other operators."""

import numpy as np
import onnx
import pytest

import stepwell
from support.models import graph, graph_text

X = np.float32([[1, -2, 3], [-4, 5, 6]])
HEADER = '<domain: "custom", opset_import: ["" : 19, "custom" : 1]>'


def with_functions(nodes, *functions, outputs="y"):
    parts = [graph_text("float[2,3] x", nodes, outputs), *(f"{HEADER} {f}" for f in functions)]
    return onnx.parser.parse_model("\n".join(parts))


def test_local_functions_nest_and_take_attributes_defaults_and_absent_inputs():
    model = with_functions(
        "y = custom.Twice <slope = 0.5> (x)  z = custom.Leak (x)",
        """Twice <slope> (a) => (b) {
            x = custom.Leak <alpha: float = @slope> (a)
            b = custom.Leak <alpha: float = @slope> (x)
        }""",
        """Leak <alpha: float = 0.125> (a, low) => (b) {
            x = LeakyRelu <alpha: float = @alpha> (a)
            b = Clip (x, low)
        }""",
        outputs="y, z",
    )
    outputs = stepwell.compile(model).run({"x": X})
    np.testing.assert_array_equal(outputs["y"], np.where(X < 0, X / 4, X))
    np.testing.assert_array_equal(outputs["z"], np.where(X < 0, X / 8, X))


def test_an_unsupported_operator_is_found_in_a_function_and_in_a_subgraph():
    model = with_functions(
        """[call] a = custom.F (x)
        [branch] y = custom.F <body = g () => (b) { [deep] b = custom.Spell (a) }> (a)""",
        "F (a) => (b) { [inner] b = custom.Magic (a) }",
    )
    message = "custom.Magic: 'call/inner'\n  custom.Spell: 'branch/deep'"
    with pytest.raises(stepwell.UnsupportedError, match=message):
        stepwell.compile(model)


def test_a_function_that_calls_itself_is_refused():
    model = with_functions("y = custom.F (x)", "F (a) => (b) { b = custom.F (a) }")
    with pytest.raises(stepwell.ModelError, match="functions call each other"):
        stepwell.compile(model)


def test_onnxs_own_body_is_expanded():
    case = graph("float[2,3] x", "[norm] y = MeanVarianceNormalization <axes = [1]> (x)")
    wanted = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)
    np.testing.assert_allclose(stepwell.compile(case.model).run({"x": X})["y"], wanted, atol=1e-5)
