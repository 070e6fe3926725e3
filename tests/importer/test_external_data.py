"""Weights in files beside the model."""

import tracemalloc

import numpy as np
import onnx
import pytest

import stepwell
from stepwell.dialects.onnx.loading import load_model
from stepwell.tools.referee import expected_outputs
from support.models import graph

CASE = graph(
    "float[4] x, float[4] w_",
    "c = Constant <value = float[4] {1, 2, 3, 4}> ()  s = Mul (x, c)  y = Add (s, w_)",
)
WANTED = CASE.feeds["x"] * np.float32([1, 2, 3, 4]) + CASE.weights["w_"]


def saved(folder, case=CASE):
    model, path = onnx.ModelProto(), folder / "m.onnx"
    model.CopyFrom(case.model)
    for tensor in (each.t for node in model.graph.node for each in node.attribute):
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)))
    folder.mkdir(exist_ok=True)
    options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


def rewrite(path, **entries):
    model = onnx.load(path, load_external_data=False)
    tensor = model.graph.initializer[0]
    merged = {entry.key: entry.value for entry in tensor.external_data} | entries
    del tensor.external_data[:]
    for key, value in merged.items():
        tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def test_initializers_and_constants_are_read_from_the_models_folder(tmp_path, monkeypatch):
    saved(tmp_path / "modèle")
    monkeypatch.chdir(tmp_path)
    model = load_model("modèle/m.onnx")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_allclose(stepwell.compile(model).run(CASE.feeds)["y"], WANTED, 1e-6)
    referee, expected = expected_outputs(model, CASE.feeds, is_plain=True)
    assert referee.startswith("ONNX Runtime")
    np.testing.assert_allclose(expected["y"], WANTED, 1e-6)


def test_weights_are_read_once_and_never_enter_the_proto(tmp_path):
    case = graph("int64[2] x, float[4096,2048] w_", "y = Gather (w_, x)")
    model, weights = load_model(saved(tmp_path, case)), case.weights["w_"]
    tracemalloc.start()
    compiled = stepwell.compile(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.ByteSize() < 4096 and peak < 1.5 * weights.nbytes
    np.testing.assert_array_equal(compiled.run(case.feeds)["y"], weights[case.feeds["x"]])


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "basepath", "absent", "short"])
def test_data_outside_the_folder_or_the_file_is_refused(tmp_path, way):
    path, outside = saved(tmp_path / "model"), tmp_path / "other"
    outside.write_bytes((path.parent / "data").read_bytes())
    (path.parent / "link").symlink_to(outside)
    entries = {
        "parent": {"location": "../other"},
        "absolute": {"location": outside},
        "link": {"location": "link"},
        "basepath": {"location": "other", "basepath": tmp_path},
        "absent": {"location": "nothing"},
        "short": {"length": 4096},
    }
    rewrite(path, **entries[way])
    with pytest.raises(stepwell.ModelError, match="Keep the data file in the model's folder"):
        stepwell.compile(path)


def test_bytes_have_no_folder_and_cannot_name_one(tmp_path):
    path = saved(tmp_path)
    rewrite(path, basepath=tmp_path)
    with pytest.raises(stepwell.ModelError, match="Pass the model's path"):
        stepwell.compile(path.read_bytes())
