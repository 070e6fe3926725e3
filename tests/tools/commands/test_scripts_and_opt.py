"""`--pipeline`, the flags for passes, `stepwell opt`, and resuming from saved IR."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stepwell
from simulator.installing import simulated_gpu
from stepwell.pipelines.manager.saved_ir import STAGES
from support.models import graph
from support.networks import small_network

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(autouse=True)
def models(command):
    onnx.save(small_network().model, "net.onnx")
    nodes = (
        "e = Exp (w_)  s = Add (x, e)  three = Constant <value_float = 3.0> ()  y = Div (s, three)"
    )
    onnx.save(graph("float[4] x, float[4] w_", nodes).model, "third.onnx")


def outputs(command, line):
    command(f"run {line} --output out.npz")
    return np.load("out.npz")["y"]


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_the_example_pass(command):
    script = EXAMPLES / "custom_pass.py"
    assert "arith.divf" in command("compile third.onnx --emit optimized")
    assert "arith.divf" not in command("compile third.onnx --emit optimized --pipeline", script)
    assert "check passed" in command("run third.onnx --check --pipeline", script)


def test_the_example_instrument(command):
    command("run third.onnx --pipeline", EXAMPLES / "count_ops.py")
    assert "fold-scales: 3 -> 3 generics\n" in command.errors


def test_a_printed_pipeline_can_be_given_back(command):
    text = command("opt --print-pipeline --disable-pass winograd")
    expected = command("compile net.onnx --emit kernels --disable-pass winograd")
    assert command("compile net.onnx --emit kernels --pipeline", text) == expected
    assert "@winograd" not in expected


def test_the_flags_for_instruments(command):
    report = command(
        "run third.onnx --json --print-ir-after fuse-kernels --time-passes --dump-ir dump"
    )
    assert json.loads(report)["outputs"]["y"]["shape"] == [4]
    assert command.errors.count("// ----- IR after") == 1
    assert "in all" in command.errors
    assert Path("dump/0001-move-codes.mlir").exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "def pipeline(p):\n    return p.remove('winogard')",
            "s.py, line 2: there is no pass",
        ),
        ("\n\npipeline = 1 / 0", "s.py, line 3: ZeroDivisionError"),
        ("def pipeline(:", "s.py: SyntaxError"),
        ("pipelin = 1", "defines neither `pipeline` nor `instruments`"),
        ("instruments = [print]", "is not an instrument"),
        (None, "there is no pipeline script s.py"),
    ],
)
def test_a_bad_script(command, script, message):
    if script:
        Path("s.py").write_text(script)
    assert message in command("run third.onnx --pipeline s.py", status=2)


def test_opt_runs_our_passes_and_upstreams(command, monkeypatch):
    command("compile net.onnx --emit imported -o in.mlir")
    command(
        "opt in.mlir -o out.mlir --pass-pipeline", "assign-layouts,winograd{tile=2},func.func(cse)"
    )
    assert "tile = 2" in Path("out.mlir").read_text()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("out.mlir").read_bytes())))
    Path("kernels.mlir").write_text(command("opt --pass-pipeline hoist-weights,fuse-kernels"))
    assert "check passed" in command("run kernels.mlir --weights in.mlir.weights.npz --check")


def test_opt_takes_ir_that_is_no_model(command):
    Path("f.mlir").write_text(
        """func.func @f() -> i32 { %a = arith.constant 2 : i32
                                   %b = arith.addi %a, %a : i32  return %b : i32 }"""
    )
    assert "arith.constant 4" in command("opt f.mlir --pass-pipeline canonicalize")
    assert "the IR has no @main" in command("opt f.mlir --pass-pipeline fold-scales", status=2)


def test_opt_takes_a_whole_pipeline_and_a_scripts_passes(command):
    command("compile third.onnx --emit imported -o in.mlir")
    assert "llvm.func @stepwell_main" in command(
        "opt in.mlir --pass-pipeline", command("opt --print-pipeline")
    )
    script = EXAMPLES / "custom_pass.py"
    assert "divf" not in command(
        "opt in.mlir --pass-pipeline multiply-by-reciprocal --pipeline", script
    )


@pytest.mark.parametrize(
    ("target", "name", "message"),
    [
        ("cpu", "pack-operands", "a pass for a GPU was given IR for another target"),
        ("cuda:sm_80", "pack-weights", "a pass for a CPU was given IR for another target"),
        ("cpu", "lower-entry-points", "memory was not planned"),
    ],
)
def test_opt_says_when_a_pass_does_not_suit_the_ir(command, target, name, message):
    command(f"compile third.onnx --emit imported --target {target} -o in.mlir")
    assert message in command(f"opt in.mlir --pass-pipeline {name}", status=2)


def test_opt_lists_the_passes(command):
    listing = command("opt --list-passes")
    assert [
        each
        for each in ("split-phases", "option tile (0)", "pack-operands", "canonicalize")
        if each not in listing
    ] == []


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("stage", STAGES)
def test_a_run_resumed_from_each_stage_gives_the_same_bits(command, stage, level):
    command(f"compile net.onnx -O{level} --emit {stage} -o saved.mlir")
    np.testing.assert_array_equal(
        outputs(command, f"saved.mlir -O{level}"), outputs(command, f"net.onnx -O{level}")
    )


@pytest.mark.parametrize("stage", STAGES)
def test_a_gpu_run_resumed_from_each_stage_gives_the_same_bits(command, stage):
    flags = "--target cuda --precision fp16"
    with simulated_gpu(90):
        expected = outputs(command, f"net.onnx {flags}")
        command(f"compile net.onnx {flags} --emit {stage} -o saved.mlir")
        np.testing.assert_array_equal(
            outputs(command, f"saved.mlir {flags * (stage == 'imported')}"), expected
        )


@pytest.mark.parametrize("stage", STAGES)
def test_ir_that_was_edited_by_hand_runs_as_edited(command, stage):
    command(f"compile third.onnx --emit {stage} -o saved.mlir")
    edit("saved.mlir", "3.0000", "6.0000")
    np.testing.assert_allclose(
        2 * outputs(command, "saved.mlir"), outputs(command, "third.onnx"), rtol=1e-6
    )


def test_compile_resumes_too_and_carries_the_weights_on(command):
    command("compile net.onnx --emit optimized -o a.mlir")
    command("compile a.mlir --emit scheduled -o b.mlir")
    case = small_network()
    np.testing.assert_array_equal(
        stepwell.compile("b.mlir").run(case.feeds)["y"],
        stepwell.compile(case.model).run(case.feeds)["y"],
    )
    assert "already at scheduled" in command("compile b.mlir --emit kernels", status=2)


@pytest.mark.parametrize(
    ("stage", "old", "new", "message"),
    [
        ("imported", "arith.addf", "arith.oops", "not valid MLIR"),
        ("imported", "@main", "@other", "has no @main"),
        ("imported", "stepwell.input", "stepwell.inpt", "with a role"),
        ("imported", '"float32"', '"float64"', "with a role"),
        ("kernels", 'cpu = "', 'cpu = "z80-', "another machine's CPU"),
        ("kernels", "l1_bytes", "l0_bytes", "description of its target is damaged"),
        ("scheduled", '"w_"', '"w_other"', "weight 'w_other' is missing"),
        ("llvm", "weight_sizes", "sizes", "stepwell.program is damaged"),
    ],
)
def test_bad_saved_ir(command, stage, old, new, message):
    command(f"compile third.onnx --emit {stage} -o saved.mlir")
    edit("saved.mlir", old, new)
    assert message in command("run saved.mlir", status=2)


@pytest.mark.parametrize("stage", STAGES)
def test_weights_that_are_missing_or_too_small(command, stage):
    command(f"compile third.onnx --emit {stage} -o saved.mlir")
    shutil.copy("saved.mlir", "copy.mlir")
    assert "--weights" in command("run copy.mlir", status=2)
    np.savez("small.npz", w_=np.zeros(3, "f4"))
    assert "not of the type and shape" in command("run copy.mlir --weights small.npz", status=2)


def test_a_later_stage_keeps_its_target(command):
    command("compile third.onnx --emit kernels --target cpu:aarch64 -o saved.mlir")
    assert "fadd" in command("compile saved.mlir --emit asm")
    assert "another target" in command(
        "compile saved.mlir --emit asm --target cuda:sm_90", status=2
    )
