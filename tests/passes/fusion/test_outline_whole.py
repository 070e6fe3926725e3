from stepwell.passes.fusion.fuse_kernels import FuseKernels
from stepwell.passes.fusion.outline_whole import OutlineWhole
from support.models import graph
from support.passes import checked_ir

CASE = graph("float[3,4] x, float[4,5] w_", "p = MatMul (x, w_)  y = Softmax (p)")


def test_the_graph_becomes_one_kernel():
    ir = checked_ir(CASE, OutlineWhole())
    assert ir.calls == ["graph"]
    assert "linalg" not in ir.function("main")


def test_kernels_are_inlined_into_it():
    ir = checked_ir(CASE, FuseKernels(), OutlineWhole())
    assert ir.calls == ["graph"]
    assert ir.count("func.func") == 2
