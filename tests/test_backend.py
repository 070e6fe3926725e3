import numpy as np
import onnx
import pytest

import stepwell
from stepwell import backend
from support.models import graph

CASE = graph("float[3] a, float[3] b", "y = Sub (a, b)  z = Neg (a)", "y, z")
A, B = CASE.feeds.values()


def test_inputs_and_outputs_go_by_place_or_by_name():
    prepared = backend.prepare(CASE.model, opt_level=1)
    for outputs in prepared.run([A, B]), prepared.run({"b": B, "a": A}):
        np.testing.assert_array_equal([outputs[0], outputs["z"]], [A - B, -A])
    with pytest.raises(stepwell.InputError, match=r"1 arrays were given for the inputs \['a', 'b'"):
        prepared.run(A)


def test_one_node():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    (clipped,) = backend.run_node(node, [A, np.float32(0)], opset_version=13)
    np.testing.assert_array_equal(clipped, np.minimum(A, 0))


def test_what_is_compatible():
    assert backend.is_compatible(CASE.model)
    assert not backend.is_compatible(CASE.model, "TPU")
    assert not backend.is_compatible(graph("float[3] x", "y = custom.Magic (x)").model)
