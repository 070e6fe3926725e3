import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stepwell
from simulator.assembler import assemble
from simulator.installing import simulated_gpu
from stepwell.runtime.cuda.driver import bindings
from stepwell.tools.main import main
from support.models import graph
from support.reference import assert_agree, expected_outputs

FIXTURE = Path(__file__).parent / "bundle-version-1"


def network(seed=0):
    """It has weights, a scalar that is folded, and a table that the importer derives."""
    return graph(
        "float[1,16,6,6] x, float[16,16,3,3] w_filters, float w_folded",
        """c = Conv (x, w_filters)  s = Add (c, w_folded)
           y = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1]> (s)""",
        seed=seed,
    )


@pytest.fixture
def saved(tmp_path):
    stepwell.compile(network().model, "cuda:sm_90", precision="fp16").save(tmp_path / "bundle")
    return tmp_path / "bundle"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_loaded_bundle_gives_the_same_bits(tmp_path):
    case = network()
    with simulated_gpu(90):
        model = stepwell.compile(case.model, "cuda", precision="fp16")
        model.save(tmp_path / "bundle")
        loaded = stepwell.load(tmp_path / "bundle")
        assert (loaded.program, loaded.inputs) == (model.program, model.inputs)
        np.testing.assert_array_equal(loaded.run(case.feeds)["y"], model.run(case.feeds)["y"])


def test_weights_may_be_left_out_and_supplied(tmp_path):
    case = network()
    with simulated_gpu(80):
        stepwell.compile(case.model, "cuda").save(tmp_path / "bundle", weights=False)
        assert (tmp_path / "bundle/model.weights").stat().st_size < 200
        case.weights["w_filters"] = other = network(seed=1).weights["w_filters"]
        case.model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(other, "w_filters"))
        outputs = stepwell.load(tmp_path / "bundle", case.weights).run(case.feeds)
    assert_agree(outputs, expected_outputs(case))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "saved without its weights.*'w_filters'"),
        ({"w_filters": np.zeros((16, 16, 3, 3))}, "weight 'w_filters' has type float64"),
        ({"w_filters": np.zeros((16, 16), "f4")}, "weight 'w_filters' has shape"),
        ({**network().weights, "w_folded": np.float32(9)}, "'w_folded' was compiled into the code"),
        ([1], "must be a dict"),
    ],
)
def test_bad_weights(tmp_path, weights, message):
    stepwell.compile(network().model, "cuda:sm_80").save(tmp_path / "bundle", weights=False)
    with pytest.raises(stepwell.InputError, match=message):
        stepwell.load(tmp_path / "bundle", weights)


def test_weights_are_not_silently_ignored(saved):
    with pytest.raises(stepwell.InputError, match="has its own weights"):
        stepwell.load(saved, network().weights)


def test_loading_needs_neither_mlir_nor_onnx(saved):
    script = "import sys, stepwell; model = stepwell.load(sys.argv[1]); "
    script += "print(model.outputs[0], {'mlir', 'onnx'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", script, saved], text=True)
        == "float32[1, 16, 4, 4] set()\n"
    )


def test_the_same_model_gives_the_same_bytes(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "empty cache"))
    stepwell.compile(network().model, "cuda:sm_90", precision="fp16").save(tmp_path / "again")
    stepwell.load(saved).save(tmp_path / "resaved")
    assert contents(tmp_path / "again") == contents(saved) == contents(tmp_path / "resaved")


def test_a_version_1_bundle_still_loads(tmp_path):
    model = stepwell.load(FIXTURE)
    assert [str(spec) for spec in model.inputs + model.outputs] == [
        "float32[64, 64]",
        "float32[64, 16]",
    ]
    assert any(kernel.tensor_maps for kernel in model.program.kernels.values())
    np.testing.assert_array_equal(model._weights["w_"].ravel(), np.arange(1024))


def test_every_damaged_or_missing_file_is_refused(saved):
    for name, content in contents(saved).items():
        middle = len(content) // 2
        for damaged in (
            content[:middle],
            content[:middle] + b"7" + content[middle:].replace(b"1", b"2"),
            None,
        ):
            (saved / name).unlink() if damaged is None else (saved / name).write_bytes(damaged)
            with pytest.raises(stepwell.ModelError, match=name):
                stepwell.load(saved)
        (saved / name).write_bytes(content)


def test_a_manifest_may_be_reformatted_but_not_changed(saved):
    path = saved / "manifest.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert stepwell.load(saved).inputs[0].name == "x"
    for change, message in (
        ({"weights_size": 1}, "has been altered"),
        ({"format_version": 3}, "Upgrade"),
    ):
        path.write_text(json.dumps(fields | change))
        with pytest.raises(stepwell.ModelError, match=message):
            stepwell.load(saved)


def test_a_bundle_replaces_only_a_bundle(saved):
    other = stepwell.compile(graph("float[2] x", "y = Neg (x)").model, "cuda:sm_80")
    (saved / "notes.txt").write_text("mine")
    for place in saved, saved / "notes.txt", saved.parent:
        with pytest.raises(stepwell.UsageError, match="something other than a bundle"):
            other.save(place)
    (saved / "notes.txt").unlink()
    other.save(saved)
    assert len(list(saved.glob("*.ptx"))) == 1
    assert [path.name for path in saved.parent.iterdir()] == ["bundle"]


def test_a_failed_save_keeps_the_old_bundle(saved, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    before = contents(saved)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(stepwell.UsageError, match="No space left"):
        stepwell.load(saved).save(saved, weights=False)
    assert (contents(saved), [path.name for path in saved.parent.iterdir()]) == (before, ["bundle"])


def test_the_command_makes_bundles_and_ptx_with_no_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    bindings.cache_clear()
    onnx.save(network().model, "m.onnx")
    assert (
        main(["compile", "m.onnx", "--target", "cuda:sm_90", "--precision", "tf32", "-o", "out"])
        == 0
    )
    assert stepwell.load("out").program.precision == "tf32"
    assert (
        main(["compile", "m.onnx", "--target", "cuda:sm_90", "--emit", "ptx", "-o", "m.ptx"]) == 0
    )
    assert assemble(Path("m.ptx").read_text()) > 0
    assert main(["compile", "m.onnx", "--emit", "ptx"]) == 2
