"""Inputs as people bring them. Each works, or the message names the cause."""

import struct
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import stepwell
from fuzzing.damage.mutations import LFS_POINTER
from stepwell.runtime.files.array_files import read_arrays
from support.models import graph, graph_text

X = np.float32([[1, 2, 3], [4, 5, 6]])
NAME, MODEL = "serving/input 1:0", "mes modèles/négation.onnxtxt"


@pytest.fixture(autouse=True)
def model(command):
    Path(MODEL).parent.mkdir()
    text = graph_text(f'float[N,3] "{NAME}"', f'# é\n"out/y:0" = Neg ("{NAME}")', '"out/y:0"')
    Path(MODEL).write_text(text, "utf-8-sig", newline="\r\n")


def save_pb(path, array, name=""):
    onnx.save_tensor(onnx.numpy_helper.from_array(np.asarray(array, "f4"), name), path)


@pytest.mark.parametrize("prefix", ["", f"{NAME}="])
@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("npy", np.save),
        ("npz", lambda path, array: np.savez_compressed(path, **{NAME: array})),
        ("pb", save_pb),
        ("PB", lambda path, array: save_pb(path, array, "another name")),
    ],
)
def test_every_format_order_and_byte_order(command, prefix, suffix, save):
    for array in X, np.asfortranarray(X), X.astype(">f4"), np.asfortranarray(X, ">f4"):
        save(path := f"mes modèles/entrée 1.{suffix}", array)
        command("run", MODEL, "--input", prefix + path, "--output", "résultat 1.npz")
        np.testing.assert_array_equal(np.load("résultat 1.npz")["out/y:0"], -X)


def test_pb_tensors_go_to_the_inputs_that_they_name(command):
    onnx.save(graph("float[2,3] a, float[2,3] b", "y = Sub (a, b)").model, "sub.onnx")
    save_pb("input_0.pb", X, "b")
    save_pb("input_1.pb", 3 * X, "a")
    command("run sub.onnx --input input_0.pb --input input_1.pb --output y.npz")
    np.testing.assert_array_equal(np.load("y.npz")["y"], 2 * X)
    save_pb("input_0.pb", X)
    assert "say which input input_0.pb is for" in command(
        "run sub.onnx --input input_0.pb", status=2
    )
    Path("sub.onnx").rename("model.pb")
    assert "not an ONNX tensor" in command("run model.pb --input a=model.pb", status=2)


def test_the_weights_of_saved_ir_may_be_in_any_order(command):
    case = graph("float[2,3] x, float[2,3] w_", "y = Add (x, w_)")
    onnx.save(case.model, "add.onnx")
    command("compile add.onnx --emit imported -o add.mlir")
    np.savez("add.mlir.weights.npz", w_=np.asfortranarray(X, ">f4"))
    np.testing.assert_array_equal(stepwell.compile("add.mlir").run({"x": X})["y"], 2 * X)


@pytest.mark.parametrize("shape", ["2x3", "2,3", "[2, 3]"])
def test_a_shape_for_an_awkward_name(command, shape):
    assert "float32[2, 3]" in command("run", MODEL, "--shape", f"{NAME}={shape}")


def test_a_shape_that_the_shell_took_apart(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("run m.onnx --shape x=[1, 3, 224, 224]")
    assert "Put a shape with spaces in quotes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["m.onnx", "m.onnxtxt", "m.mlir", "--input=x.npz", "--input=x.pb", "--records=a.jsonl"]
)
def test_a_git_lfs_pointer_is_named(command, name):
    flag, _, path = name.rpartition("=")
    Path(path).write_bytes(LFS_POINTER)
    line = [MODEL, name, "--shape", f"{NAME}=2x3"] if flag else [name]
    assert f"{path} is a Git LFS pointer" in command("run", *line, status=2)


def test_a_git_lfs_pointer_in_a_bundle_is_named(command):
    command("compile -o bundle --name m", MODEL, "--shape", f"{NAME}=2x3")
    for name in "m.weights", "manifest.json":
        Path("bundle", name).write_bytes(LFS_POINTER)
        assert f"{name} is a Git LFS pointer" in command("run bundle", status=2)


def test_a_git_lfs_pointer_is_not_read_as_external_data(command):
    source = graph("float[2] x, float[2] w_", "y = Add (x, w_)").model
    onnx.save(source, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    Path("m.data").write_bytes(LFS_POINTER)
    assert "m.data is a Git LFS pointer" in command("run m.onnx", status=2)


def test_an_npz_is_not_unpacked_past_the_limit():
    np.savez_compressed("x.npz", x=X)
    content = bytearray(Path("x.npz").read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, 3 << 30)  # its unpacked size
    Path("x.npz").write_bytes(content)
    with pytest.raises(stepwell.InputError, match=r"unpacks to 3\.0 GiB, over the limit"):
        read_arrays(Path("x.npz"))
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"")
    with pytest.raises(stepwell.InputError, match=r"numpy\.savez"):
        read_arrays(Path("x.npz"))
