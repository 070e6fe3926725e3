import re

import pytest
from mlir import ir

import stepwell
from stepwell.dialects.builtin import new_context
from stepwell.pipelines.manager.saved_ir import STAGES
from support.models import graph
from support.passes import STANDARD, checked_ir
from support.sweeps import runs_here

NETWORK = graph(
    """float[1,16,20,20] x, float[32,16,3,3] w_a, float[32] w_bias, float[32,8,2,2] w_b,
       float[64,16,1,1] w_c""",
    """[first] a = Conv <pads = [1,1,1,1]> (x, w_a, w_bias)  r = Relu (a)
       b = ConvTranspose <strides = [2,2], group = 2> (r, w_b)
       p = MaxPool <kernel_shape = [3,3]> (b)  c = Conv (p, w_c)  y = Elu (c)""",
)


def dialects(text):
    return set(re.findall(r"\b(linalg|tensor|memref|vector|scf|llvm)\.[a-z]", text))


@pytest.mark.parametrize("level", [0, 1, 3])
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_parses_back(stage, level):
    text = stepwell.emit(NETWORK.model, stage, opt_level=level)
    with new_context():
        assert ir.Module.parse(text).operation.verify()


def test_each_stage_has_its_own_dialects():
    found = {stage: dialects(stepwell.emit(NETWORK.model, stage)) for stage in STAGES}
    assert found["imported"] == found["optimized"] == found["kernels"] == {"linalg", "tensor"}
    assert found["scheduled"] - {"llvm"} == {"memref", "vector", "scf"}
    assert found["llvm"] == {"llvm"}


def test_the_ir_after_each_graph_pass_runs_on_the_plain_path():
    passes = [*STANDARD.optimize, *STANDARD.outline]
    texts = [checked_ir(NETWORK, *passes[: count + 1]).text for count in range(len(passes))]
    changing = {
        each.label for each, a, b in zip(passes[1:], texts, texts[1:], strict=False) if a != b
    }
    assert changing >= {
        "split-phases",
        "assign-layouts",
        "winograd",
        "pack-weights",
        "fuse-kernels",
    }


def test_locations_name_onnx_nodes():
    assert 'loc("first")' in stepwell.emit(NETWORK.model, "imported")


@pytest.mark.parametrize(
    ("target", "multiply"),
    [
        ("cpu:x86-64-v2", r"mulps.*%xmm"),
        ("cpu:x86-64-v3", r"vfmadd\d+ps.*%ymm"),
        ("cpu:x86-64-v4", r"vfmadd\d+ps.*%zmm"),
        ("cpu:aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_target_gets_its_own_vector_instructions(target, multiply):
    assert re.search(multiply, stepwell.emit(NETWORK.model, "asm", target))


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:aarch64"])
def test_the_inner_loop_of_a_product_keeps_its_totals_in_registers(target):
    case = graph("float[196,256] x, float[256,192] w_", "y = MatMul (x, w_)")
    blocks = re.split(r"^\.LBB\w+:", stepwell.emit(case.model, "asm", target), flags=re.MULTILINE)
    hottest = max(blocks, key=lambda block: len(re.findall("vfmadd|fmla", block)))
    loop = re.split(r"\n\t(?:j\w+|b\.\w+|cbn?z)\t", hottest)[0]
    assert re.search("vfmadd|fmla", loop)
    assert not re.search(r"\(%rsp\)|\[sp", loop)


def test_the_same_model_gives_the_same_code():
    assert stepwell.emit(NETWORK.model, "asm") == stepwell.emit(NETWORK.model, "asm")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cpu:z80"}, "no target 'cpu:z80'. Choose from: cpu, "),
        ({"opt_level": 5}, "no optimisation level 5"),
        ({"threads": 0}, "threads must be a whole number from 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(stepwell.UsageError, match=message):
        stepwell.compile(NETWORK.model, **options)


def test_code_for_another_architecture_is_not_run():
    other = "cpu:x86-64-v3" if runs_here("cpu:aarch64") else "cpu:aarch64"
    model = stepwell.compile(NETWORK.model, other, opt_level=0)
    with pytest.raises(stepwell.UsageError, match="this machine cannot run"):
        model.run(NETWORK.feeds)
