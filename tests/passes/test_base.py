from dataclasses import dataclass

import pytest

import stepwell
from stepwell.passes.base import Pass, Upstream
from stepwell.passes.cpu.emit.emit_kernels import EmitKernels
from stepwell.passes.graph.rewriting import main_function
from stepwell.passes.graph.winograd import Winograd
from support.models import graph
from support.passes import checked_ir, ir_after

CASE = graph("float[4] x", "a = Exp (x)  b = Exp (x)  y = Add (a, b)")


@dataclass(frozen=True)
class DropReturn(Pass):
    name = "drop-return"

    def apply(self, module):
        main_function(module).terminator.erase()


def test_a_pass_prints_as_pipeline_text():
    passes = [Winograd(), EmitKernels(fast_math=True), Upstream("cse")]
    assert list(map(str, passes)) == ["winograd{tile=0}", "emit-kernels{fast-math=true}", "cse"]


def test_upstream_passes_run_beside_ours():
    assert checked_ir(CASE, Upstream("cse"), Winograd()).count("math.exp") == 1


def test_invalid_ir_is_blamed_on_the_pass_that_left_it():
    with pytest.raises(stepwell.CompilerError, match="pass drop-return failed"):
        ir_after(CASE, DropReturn(), Winograd())
