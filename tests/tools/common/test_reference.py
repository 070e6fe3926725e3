"""Where ONNX Runtime gives no answer, -O0 does."""

import sys

import numpy as np
import onnx

from stepwell.tools.common import reference
from support.models import graph, graph_text


def test_o0_takes_a_feed_in_place_of_a_default(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model = onnx.parser.parse_model(graph_text("float[2] a, float[2] b = {1, 2}", "y = Add (a, b)"))
    feeds = {"a": np.float32([1, 1]), "b": np.float32([10, 20])}
    _, outputs = reference.expected_outputs(model, feeds, is_plain=False)
    assert outputs["y"].tolist() == [11, 21]


def test_an_error_with_no_message_is_a_refusal_too(monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(reference, "_ask_onnxruntime", out_of_memory)
    case = graph("float[2] x", "y = Neg (x)")
    name, outputs = reference.expected_outputs(case.model, case.feeds, is_plain=False)
    assert "MemoryError" in name
    assert (outputs["y"] == -case.feeds["x"]).all()
