"""Bundles for other CPUs than this one, under qemu-user."""

import json
import platform
from dataclasses import replace
from functools import partial

import onnx
import pytest

import stepwell
from stepwell.pipelines.bundles.refitting import refit
from support.bundles import (
    build_example,
    contents,
    embedder,
    execute,
    network,
    require_tools,
    run_example,
    save,
    sentences,
)
from support.reference import assert_agree, expected_outputs
from support.sweeps import runs_here

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="builds on x86-64")
AARCH64_TOOLS = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.fixture(scope="module")
def for_aarch64(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross") / "aarch64"
    return save(network(), folder, "cpu:aarch64"), folder


def test_aarch64_code_is_right(for_aarch64):
    require_tools(*AARCH64_TOOLS)
    case, (_, folder) = network(), for_aarch64
    program = build_example(folder, "aarch64-linux-gnu-gcc", "-static")
    run = partial(execute, "qemu-aarch64", "-cpu", "cortex-a53", program)
    assert_agree(run_example(folder, case.feeds, run), expected_outputs(case))
    assert (folder / "libmodel.so").exists()


def test_an_open_bundle_for_aarch64_is_refitted_and_right(tmp_path):
    require_tools(*AARCH64_TOOLS)
    save(embedder(), folder := tmp_path / "open", "cpu:aarch64")
    refit((case := replace(embedder(seed=1), feeds=sentences(3, 7))).model, folder, folder)
    program = build_example(folder, "aarch64-linux-gnu-gcc", "-static")
    run = partial(execute, "qemu-aarch64", program, "-sbatch_size=3", "-ssequence_length=7", "-t2")
    assert_agree(run_example(folder, case.feeds, run), expected_outputs(case))


def test_an_aarch64_cpu_without_a_feature_gets_a_status(for_aarch64, tmp_path, monkeypatch):
    """As if the model had been compiled on a machine that has the feature."""
    require_tools(*AARCH64_TOOLS)
    model, _ = for_aarch64
    newer = replace(model.program.cpu, features=("dotprod", "sve2"))
    monkeypatch.setattr(model, "program", replace(model.program, cpu=newer))
    model.save(folder := tmp_path / "newer")
    program = build_example(folder, "aarch64-linux-gnu-gcc", "-static")
    for cpu, status in ("cortex-a53", 2), ("cortex-a76", 2), ("max", 0):
        printed = execute("qemu-aarch64", "-cpu", cpu, program, cwd=folder, status=status)
        assert ("lacks features" in printed) == bool(status)


def test_another_cpus_bundle_is_not_loaded_but_is_refitted(for_aarch64, command, tmp_path):
    _, folder = for_aarch64
    with pytest.raises(stepwell.UsageError, match="it is for aarch64, and this CPU is x86_64"):
        stepwell.load(folder)
    for tool in "run", "bench", "profile":
        assert "cannot run the code for cpu:aarch64" in command(tool, folder, status=2)
    onnx.save(network(seed=1).model, "new.onnx")
    command("compile new.onnx -o refitted --refit", folder)
    save(network(seed=1), tmp_path / "fresh", "cpu:aarch64")
    assert contents(tmp_path / "refitted") == contents(tmp_path / "fresh") != contents(folder)


@pytest.mark.parametrize(
    ("level", "suitable", "unsuitable"),
    [
        ("v2", "Nehalem", ["core2duo"]),
        ("v3", "Haswell", ["Nehalem", "Haswell,-fma", "Haswell,-xsave", "Haswell,level=4"]),
        ("v4", None, ["Haswell"]),  # qemu has no AVX-512
    ],
)
def test_each_level_of_x86_64_runs_where_it_can(level, suitable, unsuitable, tmp_path):
    require_tools("qemu-x86_64")
    case, folder, target = network(), tmp_path / level, f"cpu:x86-64-{level}"
    save(case, folder, target)
    program = build_example(folder)
    for cpu in unsuitable:
        for threads in 1, 2:
            command = "qemu-x86_64", "-cpu", cpu, program, "-t", threads
            assert "(status -2)" in execute(*command, cwd=folder, status=2)
    if suitable or runs_here(target):
        run = partial(execute, *(["qemu-x86_64", "-cpu", suitable] if suitable else []), program)
        assert_agree(run_example(folder, case.feeds, run), expected_outputs(case))
    if not runs_here(target):
        with pytest.raises(stepwell.UsageError, match="this CPU lacks avx"):
            stepwell.load(folder)
    lanes = {"v2": 16, "v3": 32, "v4": 64}[level]
    assert f"vector_bytes = {lanes}" in (folder / "planned.mlir").read_text()
    assert json.loads((folder / "manifest.json").read_text())["target"] == target
