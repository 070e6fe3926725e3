"""No output replaces what is read, nor another output."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stepwell
from support.models import graph

CASE = graph("float[1,4] x, float[4,4] w_", "y = MatMul (x, w_)")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    model = onnx.ModelProto.FromString(CASE.model.SerializeToString())
    path = folder / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    np.save(folder / "x.npy", CASE.feeds["x"])
    np.savez(folder / "w.weights.npz", **CASE.weights)
    stepwell.compile(path, instruments=[stepwell.DumpIR(folder / "dump")]).save(folder / "bundle")
    stepwell.quantize(path, folder / "x.npy").profile.save(folder / "q.profile.json")
    (folder / "m.mlir").write_text(stepwell.emit(path, "imported"))
    (folder / "log").touch()
    (folder / "script.py").write_text("import my_plug_in\ninstruments = []")
    (folder / "my_plug_in.py").write_text("# mine")
    return folder


@pytest.fixture(autouse=True)
def nothing_changes(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_plug_in", None)
    for path in filter(Path.is_file, originals.rglob("*")):
        assert (tmp_path / path.relative_to(originals)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("run m.onnx --output", "m.data"),
        ("run bundle --output", "bundle/m.weights"),
        ("run m.onnx --records log --output", "log"),
        ("profile m.onnx --trace", "m.data"),
        ("profile m.onnx --input x.npy --trace", "x.npy"),
        ("inspect m.onnx -o", "m.data"),
        ("compile m.onnx --emit imported -o", "m.data"),
        ("compile m.onnx --emit imported --no-weights --pipeline script.py -o", "script.py"),
        ("compile m.onnx --emit imported --no-weights --pipeline script.py -o", "my_plug_in.py"),
        ("quantize m.onnx --calibration x.npy -o", "m.data"),
        ("quantize m.onnx --calibration . -o q.onnx --save-profile", "x.npy"),
        ("quantize m.onnx --profile q.profile.json -o", "q.profile.json"),
        ("tune m.onnx --records", "m.data"),
        ("tune m.onnx --pipeline script.py --records", "script.py"),
        ("tune m.onnx --plot", "m.data"),
        ("opt m.mlir -o", "m.mlir"),
        ("opt m.mlir --pipeline script.py -o", "script.py"),
    ],
)
def test_an_input_is_not_replaced(line, name, link, command):
    if link:
        link(name, name := "alias")
    error = command(line, name, status=2)
    assert "overwrite an input" in error or "inside the bundle" in error


@pytest.mark.parametrize(
    "line",
    [
        "compile m.mlir --weights w.weights.npz --emit kernels -o w",
        "compile bundle/planned.mlir --weights w.weights.npz -o bundle",
        "compile m.onnx --refit bundle -o bundle/new",
        "opt dump/0000-input.mlir --dump-ir dump",
        "bench dump/0000-input.mlir --weights w.weights.npz --dump-ir absent/../dump",
        "compile m.onnx -o out --dump-ir out",
        "compile m.onnx --emit kernels -o dump/0000-input.mlir --dump-ir dump",
        "blame m.onnx -o out --dump-ir out",
        "tune m.onnx --records a.png --plot ./a.png",
    ],
)
def test_folders_and_second_outputs(line, command):
    assert "would overwrite" in command(line, status=2)


def test_blame_and_dumps_leave_a_users_folder(command):
    assert "holds something already" in command("blame m.onnx -o absent/../dump", status=2)
    Path("notes").mkdir()
    Path("notes/2026-ideas.mlir").touch()
    assert "more than a dump" in command("run m.onnx --dump-ir notes", status=2)


def test_saving_from_python_spares_what_was_read():
    result = stepwell.quantize("m.onnx", iter(["x.npy"]))
    for name in "m.onnx", "absent/../m.data", "x.npy":
        for save in result.save, result.profile.save:
            with pytest.raises(stepwell.UsageError, match="overwrite an input"):
                save(name)
    with pytest.raises(stepwell.UsageError, match="overwrite an input"):
        stepwell.compile("bundle/planned.mlir", weights="w.weights.npz").save("bundle")
    with pytest.raises(stepwell.UsageError, match="overwrite an input"):
        stepwell.emit("dump/0000-input.mlir", "kernels", instruments=[stepwell.DumpIR("dump")])
    with pytest.raises(stepwell.UsageError, match="overwrite an input"):
        stepwell.tune("m.onnx", records="m.data")
