"""The GPU's graph passes. The values of their IR are computed by the CPU's plain path."""

import re

import numpy as np
import pytest
from mlir import ir

import stepwell
from stepwell.dialects.builtin import new_context
from stepwell.passes.base import run_passes
from stepwell.passes.cuda.schedule.narrow_operands import NarrowOperands
from stepwell.passes.cuda.schedule.pack_operands import PackOperands
from stepwell.passes.cuda.schedule.split_reductions import SplitReductions
from stepwell.passes.graph.assign_layouts import AssignLayouts
from stepwell.pipelines.backends.cpu.targets import machine_for
from stepwell.pipelines.backends.cuda.targets import gpu_for
from stepwell.pipelines.driver.compilation import Compilation, import_for
from stepwell.pipelines.manager.saved_ir import STAGES
from support.models import graph
from support.passes import PLAIN, Text
from support.reference import NARROW_TOLERANCES, assert_agree, expected_outputs

LAYOUTS = AssignLayouts()
RESIDUAL = graph(
    "float[1,3,12,12] x, float[16,3,3,3] w_a, float[16,16,3,3] w_b",
    """a = Conv (x, w_a)  r = Relu (a)  p = MaxPool <kernel_shape = [2,2]> (r)
       b = Conv <pads = [1,1,1,1]> (p, w_b)  y = Add (b, p)""",
)


def after(case, *passes, precision="fp32"):
    """The IR, and the outputs that it computes."""
    with new_context():
        module, weights = import_for(gpu_for("cuda:sm_90", precision), case.model)
        run_passes(passes, module)
        text = Text(module.operation.get_asm(use_local_scope=True))
        machine_for("cpu", 1).attach_to(module)
        return text, Compilation(module, PLAIN, lambda: weights).build().run(case.feeds)


def checked(case, *passes, precision="fp32"):
    text, outputs = after(case, *passes, precision=precision)
    assert_agree(outputs, expected_outputs(case), share=NARROW_TOLERANCES.get(precision))
    return text


def main_calls(case, **options):
    return (
        Text(stepwell.emit(case.model, "scheduled", "cuda:sm_90", **options)).function("main").calls
    )


@pytest.mark.parametrize(("precision", "channels"), [("fp32", 4), ("fp16", 8)])
def test_pack_operands_pads_a_first_layer_to_16_bytes_a_pixel(precision, channels):
    text = checked(RESIDUAL, LAYOUTS, PackOperands(), precision=precision)
    assert f"tensor<1x12x12x{channels}xf32>" in text
    assert f"tensor<16x3x3x{channels}xf32>" in text


def test_pack_operands_transposes_a_matrix_that_is_an_input():
    assert "tensor<24x32xf32>" in checked(
        graph("float[9,32] a, float[32,24] b", "y = MatMul (a, b)"), PackOperands()
    )


def test_pack_operands_puts_depthwise_taps_first():
    case = graph("float[1,16,7,7] x, float[16,1,3,3] w_", "y = Conv <group = 16> (x, w_)")
    assert "tensor<3x3x16xf32>" in checked(case, LAYOUTS, PackOperands())


def test_narrow_operands_stores_activations_as_float16_and_sums_in_float32():
    text = checked(RESIDUAL, LAYOUTS, PackOperands(), NarrowOperands(), precision="fp16")
    assert {"1x10x10x16xf16", "1x9x9x16xf16", "16x3x3x16xf16"} <= set(
        re.findall(r"tensor<(\w+)>", text.text)
    )
    assert not re.search(r"arith\.(addf|mulf) .* : f16", text.text)


def test_narrowing_adds_no_kernel_and_borders_need_none():
    kernels = ["map", "contraction", "reduce", "contraction", "map"]
    assert [main_calls(RESIDUAL, precision=each) for each in ("fp32", "tf32", "fp16")] == [
        kernels
    ] * 3


def test_the_branch_of_a_residual_that_goes_through_memory_is_float16():
    case = graph(
        "float[1,16,8,8] x, float[32,16,1,1] w_a, float[32,16,1,1] w_b",
        "a = Conv (x, w_a)  b = Conv (x, w_b)  y = Add (a, b)",
    )
    text = Text(stepwell.emit(case.model, "kernels", "cuda:sm_90", precision="fp16"))
    assert re.findall(r"call @contraction.*-> tensor<1x8x8x32x(f\d+)>", text.text) == ["f16"] * 2


def test_narrow_operands_never_rounds_an_output():
    case = graph("float[9,32] x, float[32,24] w_", "e = Exp (x)  y = MatMul (e, w_)", "y, e")
    _, outputs = after(case, NarrowOperands(), precision="fp16")
    np.testing.assert_allclose(outputs["e"], np.exp(case.feeds["x"]), rtol=1e-6)


def test_tf32_is_rounded_to_the_nearest_and_keeps_nan():
    case = graph("float[8,16] x, float[16,16] identity", "y = MatMul (x, identity)")
    case.feeds["identity"] = np.eye(16, dtype=np.float32)
    case.feeds["x"][0, :3] = 1 + 2**-11 + 2**-20, 1 + 2**-11 - 2**-20, 3e30
    case.feeds["x"][1, 0] = np.int32(0x7FFFFFFF).view(np.float32)
    y = after(case, NarrowOperands(), precision="tf32")[1]["y"]
    assert y[0, :3].tolist() == [1 + 2**-10, 1, pytest.approx(3e30, rel=2**-11)]
    assert np.isnan(y[1]).all()


def test_split_reductions_shares_a_deep_product_that_has_few_tiles():
    deep = graph("float[1,512,4,4] x, float[32,512,3,3] w_", "y = Conv <pads = [1,1,1,1]> (x, w_)")
    text = checked(deep, LAYOUTS, PackOperands(), SplitReductions())
    assert re.search(r"-> tensor<(\d+x)+1x4x4x32xf32>", text.text)
    assert main_calls(deep, precision="fp16") == ["map", "contraction", "reduce", "map"]


def test_split_reductions_leaves_a_product_that_fills_the_gpu():
    wide = graph("float[4096,1024] x, float[1024,1024] w_", "y = MatMul (x, w_)")
    assert main_calls(wide) == ["contraction"]


@pytest.mark.parametrize(
    ("batch", "precision", "pays"), [(32, "fp32", True), (32, "fp16", False), (1, "fp32", False)]
)
def test_winograd_is_chosen_only_where_it_is_estimated_to_pay(batch, precision, pays):
    case = graph(f"float[{batch},64,28,28] x, float[128,64,3,3] w_", "y = Conv (x, w_)")
    assert ("winograd" in main_calls(case, precision=precision)) == pays


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_parses_back(stage):
    text = stepwell.emit(RESIDUAL.model, stage, "cuda:sm_90", precision="fp16")
    with new_context():
        assert ir.Module.parse(text).operation.verify()
    assert ("gpu.module" in text, "nvvm." in text) == (
        stage == "llvm",
        stage in ("scheduled", "llvm"),
    )
