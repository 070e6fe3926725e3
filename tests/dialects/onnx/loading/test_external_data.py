"""Weights in files beside the model."""

import tracemalloc

import numpy as np
import onnx
import pytest

import stepwell
from stepwell.dialects.onnx.loading.models import load_model
from stepwell.tools.common.reference import expected_outputs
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
    reference, expected = expected_outputs(model, CASE.feeds, is_plain=True)
    assert reference.startswith("ONNX Runtime")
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


def hub_cache(root):
    saved(root / "blobs").rename(root / "blobs/aa")
    (root / "blobs/data").rename(root / "blobs/bb")
    (folder := root / "snapshots/main").mkdir(parents=True)
    (folder / "data").symlink_to("../../blobs/bb")
    (folder / "m.onnx").symlink_to("../../blobs/aa")
    return folder / "m.onnx"


def kubernetes_volume(root):
    saved(root / "..2026")
    (root / "..data").symlink_to("..2026")
    for name in "m.onnx", "data":
        (root / name).symlink_to(f"..data/{name}")
    return root / "m.onnx"


def second_hard_link(root):
    path = saved(root / "model")
    (root / "backup").hardlink_to(root / "model/data")
    return path


def link_to_the_model_alone(root):
    (root / "latest.onnx").symlink_to(saved(root / "store"))
    return root / "latest.onnx"


@pytest.mark.parametrize(
    "layout", [hub_cache, kubernetes_volume, second_hard_link, link_to_the_model_alone]
)
def test_links_that_stay_with_the_model_are_followed(layout, tmp_path):
    (got,) = stepwell.InferenceSession(layout(tmp_path)).run(None, CASE.feeds)
    np.testing.assert_allclose(got, WANTED, 1e-6)


def test_every_command_reads_a_hub_cache(tmp_path, command):
    path = hub_cache(tmp_path)
    saved(tmp_path / "new", case := graph("float[1,4] x, float[4,4] w_", "y = MatMul (x, w_)"))
    (tmp_path / "new/m.onnx").replace(path.resolve())
    (tmp_path / "new/data").replace(tmp_path / "blobs/bb")
    np.save("x.npy", case.feeds["x"])
    assert "passed against ONNX Runtime" in command("run --check", path)
    assert "agree with ONNX Runtime" in command("blame", path)
    for line in "compile -o b", "compile --refit b", "quantize --calibration x.npy -o q.onnx":
        assert "wrote" in command(line, path)


def test_a_link_out_of_a_hub_cache_is_refused(tmp_path):
    path = hub_cache(tmp_path)
    (tmp_path / "blobs/bb").symlink_to((tmp_path / "blobs/bb").rename(tmp_path / "elsewhere"))
    with pytest.raises(stepwell.ModelError, match="outside the model's folder"):
        stepwell.compile(path)


def test_a_volume_that_is_updated_does_not_mix_its_versions(tmp_path):
    model = load_model(kubernetes_volume(tmp_path))
    (tmp_path / "..2027").mkdir()
    (tmp_path / "..2027/data").write_bytes(bytes(32))
    (tmp_path / "..data").unlink()
    (tmp_path / "..data").symlink_to("..2027")
    np.testing.assert_allclose(stepwell.compile(model).run(CASE.feeds)["y"], WANTED, 1e-6)


@pytest.mark.parametrize("element", ["int4", "bfloat16", "float8e4m3fn", "bool"])
def test_narrow_and_packed_types(element, tmp_path):
    case = graph(f"{element}[5] w_", "y = Identity (w_)", opset=21)
    got = stepwell.compile(saved(tmp_path, case)).run({})["y"]
    np.testing.assert_array_equal(got.astype("f4"), case.weights["w_"].astype("f4"))


def test_bytes_have_no_folder_and_cannot_name_one(tmp_path):
    path = saved(tmp_path)
    rewrite(path, basepath=tmp_path)
    with pytest.raises(stepwell.ModelError, match="Pass the model's path"):
        stepwell.compile(path.read_bytes())
