"""A model with open extents resumes from each stage, and an edited formula is caught."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import stepwell
from stepwell.pipelines.manager.saved_ir import STAGES
from support.control_flow import branches, number
from support.models import constant, graph

SOURCE = graph(
    "float[batch,length,4] x, float[4,2] w_, int64[1] end",
    f"""{constant("flat", [-1])}  {constant("start", [1])}  p = MatMul (x, w_)
    r = Reshape (p, flat)  both = Concat <axis = 0> (r, r)
    part = Slice (both, start, end)  y = Exp (part)""",
).model
FEEDS = {"x": np.random.default_rng(0).standard_normal((3, 5, 4), "f4"), "end": np.array([41])}


@pytest.fixture(autouse=True)
def saved(command):
    onnx.save(SOURCE, "m.onnx")


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_resumes_with_the_same_bits(command, stage):
    command(f"compile m.onnx --emit {stage} --typical length=9 -o m.mlir")
    expected = stepwell.compile(SOURCE, typical={"length": 9}).run(FEEDS)["y"]
    assert stepwell.compile("m.mlir").run(FEEDS)["y"].tobytes() == expected.tobytes()
    assert "sizes: batch=2, length=9 (typical)" in command("run m.mlir --typical batch=2")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (', ["batch~1", "length~128"]>', ">", "must give a formula for each `?`"),
        ('["batch~1", "length~128"]', '["batch~1", 5]', "must give a formula for each `?`"),
        ('["batch~1", "length~128"]', '["batch~1", "7"]', "must give a formula for each `?`"),
        ('"length~128"]', '"length"]', "'length' is not an extent"),
        ('"length~128"]', '"2*length~128"]', "input 'x' has the dimension 2*length"),
        ('"2*batch~1*length~128"', '"2*batch~1*width~128"', "width~128, which no input"),
        ('extent = "length~128"', 'extent = "length~64"', "length~64, which no input"),
        ('extent = "length~128"', 'extent = "length~128 - 1"', "tensor.empty (node 'MatMul#2')"),
        ('"2*batch~1*length~128"', '"3*batch~1*length~128"', "collapse_shape (node 'Reshape#3')"),
        ('"4*batch~1*length~128"', '"4*batch~1*length~128 + 1"', "concat (node 'Concat#4')"),
        ('x2xf32, ["batch~1", "length~128"]', 'x2xf32, ["length~128", "batch~1"]', "do not fit"),
        ('extent = "length~128"', "extent = 3", "must have a formula"),
        ('extent = "min(1, 4*batch~1*length~128)"', 'extent = "length~128 * 900"', "extract_slice"),
        (", stepwell.open", "", "needs the attribute stepwell.open"),
    ],
)
def test_an_edited_formula_is_refused(command, old, new, message):
    text = stepwell.emit(SOURCE, "imported")
    assert old in text
    Path("m.mlir").write_text(text.replace(old, new))
    assert message in command("compile m.mlir --emit kernels", status=2)


def test_a_branch_may_count_on_the_sizes_for_which_it_runs(command):
    choice = branches("r = Concat <axis = 0> (x, x)", "r = Neg (x)")
    nodes = f"{number('three', 3)}  count = Size (x)  few = Less (count, three)  y = {choice} (few)"
    onnx.save(graph("float[n] x", nodes).model, "m.onnx")
    command("compile m.onnx --emit kernels -o m.mlir")
    assert "float32[4]" in command("run m.mlir --typical n=2")


def test_opt_binds_extents_and_checks_formulas(command):
    command("compile m.onnx --emit imported -o m.mlir")
    assert "tensor<3x?x4xf32" in command("opt m.mlir --pass-pipeline bind-extents{sizes=batch=3}")
    Path("m.mlir").write_text(Path("m.mlir").read_text().replace('"2*batch', '"3*batch'))
    assert "do not fit" in command("opt m.mlir --pass-pipeline fuse-kernels", status=2)
