"""Integer kernels, which are exact: outputs are compared bit for bit."""

import platform
import re
from dataclasses import dataclass
from functools import partial

import pytest

import stepwell
from stepwell.passes.base import Pass
from stepwell.passes.quantization.contract_integers import ContractIntegers
from stepwell.pipelines.backends.cpu.targets import machine_for
from support.bundles import (
    build_example,
    execute,
    require_tools,
    run_example,
    save,
)
from support.integer_layers import quantized_network, single_layers
from support.models import graph
from support.passes import FIXED_TARGET, STANDARD, checked_ir, outputs_after
from support.reference import assert_agree, expected_outputs
from support.sweeps import runs_here

LAYERS, EXACT = single_layers()
NETWORK = quantized_network()


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v2"])
def test_single_layers_match_int64_arithmetic(target):
    if not runs_here(target):
        pytest.skip(f"needs a CPU that runs {target}")
    assert_agree(stepwell.compile(LAYERS.model, target).run(LAYERS.feeds), EXACT)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="builds on x86-64")
@pytest.mark.parametrize(("target", "cpu"), [("aarch64", "cortex-a53"), ("aarch64-dotprod", "max")])
def test_neon_kernels_match_int64_arithmetic(target, cpu, tmp_path):
    require_tools("aarch64-linux-gnu-gcc", "qemu-aarch64")
    save(LAYERS, folder := tmp_path / "layers", f"cpu:{target}")
    program = build_example(folder, "aarch64-linux-gnu-gcc", "-static")
    run = partial(execute, "qemu-aarch64", "-cpu", cpu, program)
    assert_agree(run_example(folder, LAYERS.feeds, run), EXACT)


@dataclass(frozen=True)
class Retarget(Pass):
    name = "retarget"
    target: str

    def apply(self, module):
        machine_for(self.target, 1).attach_to(module)


def test_the_form_for_vnni_matches_int64_arithmetic():
    """Its unsigned integers and packed weights, as plain loops, which any CPU runs."""
    passes = Retarget("cpu:x86-64-v4-vnni"), *STANDARD.optimize, Retarget("cpu")
    assert_agree(outputs_after(LAYERS, *passes), EXACT)


def test_a_qdq_network_is_exact_and_stores_no_floats():
    outputs = stepwell.compile(NETWORK.model).run(NETWORK.feeds)
    assert_agree(outputs, expected_outputs(NETWORK), share=1e-30)
    kernels = stepwell.emit(NETWORK.model, "kernels", FIXED_TARGET)
    main = re.search(r"func\.func @main.*?^  \}", kernels, re.DOTALL | re.MULTILINE)[0]
    stored = re.findall(r"call @([a-z]+)_.*-> tensor<(\w+)>", main)
    assert [kind for kind, _ in stored].count("contraction") == 3
    assert {shape for _, shape in stored if shape.endswith("f32")} == {"1x10xf32", "1x3x6x6xf32"}


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("cpu:x86-64-v2", r"pmaddwd.*%xmm"),
        ("cpu:x86-64-v3", r"vpmaddwd.*%ymm"),
        ("cpu:x86-64-v3-vnni", r"vpdpbusd\s.*%ymm"),
        ("cpu:x86-64-v4", r"vpmaddwd.*%zmm"),
        ("cpu:x86-64-v4-vnni", r"vpdpbusd\s.*%zmm"),
        ("cpu:aarch64", r"smlal"),
        ("cpu:aarch64-dotprod", r"sdot\s"),
    ],
)
def test_each_target_gets_its_own_instruction_and_keeps_totals_in_registers(target, instruction):
    case = graph("uint8[196,256] x, int8[256,192] w_", "y = MatMulInteger (x, w_)")
    blocks = re.split(r"^\.LBB\w+:", stepwell.emit(case.model, "asm", target), flags=re.MULTILINE)
    hottest = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    loop = re.split(r"\n\t(?:j\w+|b\.\w+|cbn?z)\t", hottest)[0]
    assert len(re.findall(instruction, loop)) >= 8
    assert not re.search(r"%rsp|\[sp", loop)


def test_it_says_why_it_declines():
    case = graph(
        "int8[4,6] x, float[4,6] real, int8[6,5] w_codes, float w_pos_one, float[6] w_pos_rows",
        """a = DequantizeLinear (x, w_pos_one)
        b = DequantizeLinear <axis = 0> (w_codes, w_pos_rows)
        y = MatMul (a, b)  z = MatMul (real, b)""",
        "y, z",
    )
    text = checked_ir(case, ContractIntegers())
    assert "no integer kernel: a scale or a zero point varies along the sum" in text
    assert "no integer kernel: an operand is not read from 8-bit integers" in text
