"""Names that are not UTF-8."""

import numpy as np
import onnx
import pytest

import stepwell
from support.models import graph

CASE = graph(
    "float[2] xQQ, float[2] w_QQ, float[dQQ] open",
    "[nQQ] tQQ = Add (xQQ, w_QQ)  yQQ = LeakyRelu <alpha = 1.0> (tQQ)",
    "yQQ",
)


def spoiled(name, model=CASE.model):
    return model.SerializeToString().replace(name.encode(), name.encode()[:-1] + b"\xff")


@pytest.mark.parametrize("name", ["xQQ", "w_QQ", "dQQ", "nQQ", "tQQ", "yQQ", "QQ"])
def test_a_name_is_escaped(name):
    def escaped(text):
        return text.replace(name, name[:-1] + r"\xff")

    proto = onnx.ModelProto.FromString(content := spoiled(name))
    outputs = stepwell.compile(proto).run({escaped(n): a for n, a in CASE.feeds.items()})
    wanted = CASE.feeds["xQQ"] + CASE.weights["w_QQ"]
    np.testing.assert_array_equal(outputs[escaped("yQQ")], wanted)
    assert proto.SerializeToString() == content


@pytest.mark.parametrize("name", ["alpha", "LeakyRelu"])
def test_an_attribute_or_operator_is_named_in_the_error(name):
    with pytest.raises((stepwell.ModelError, stepwell.UnsupportedError), match=name[:-1]):
        stepwell.compile(spoiled(name), shapes={"open": [1]})


def test_two_names_never_become_one():
    model = graph("float[2] xQQ, float[2] w_", "y = Neg (xQQ)").model
    model.graph.initializer[0].name = r"xQ\xff"
    with pytest.raises(stepwell.ModelError, match="not UTF-8"):
        stepwell.compile(spoiled("xQQ", model))
