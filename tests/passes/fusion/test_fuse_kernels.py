from stepwell.passes.fusion.fuse_kernels import FuseKernels
from support.models import graph
from support.passes import checked_ir

LAYER = "float[1,4,6,6] x, float[4,4,1,1] w_, float[4] w_bias"


def test_bias_residual_and_activation_join_their_convolution():
    nodes = "[conv] c = Conv (x, w_, w_bias)  [add] s = Add (c, x)  [relu] y = Relu (s)"
    ir = checked_ir(graph(LAYER, nodes), FuseKernels())
    assert ir.calls == ["contraction"]
    assert 'stepwell.nodes = ["conv", "add", "relu"]' in ir
    assert "linalg" not in ir.function("main")


def test_equal_kernels_are_one():
    nodes = "a = Conv (x, w_)  b = Relu (a)  c = Conv (b, w_)  y = Relu (c)"
    ir = checked_ir(graph(LAYER, nodes), FuseKernels())
    assert ir.calls == ["contraction", "contraction"]
    assert ir.count("func.func @contraction") == 1


def test_a_value_that_is_also_an_output_ends_its_kernel():
    ir = checked_ir(graph(LAYER, "c = Conv (x, w_)  y = Relu (c)", "y, c"), FuseKernels())
    assert ir.calls == ["contraction", "map"]


def test_arithmetic_is_not_repeated_inside_a_window():
    nodes = "e = Erf (x)  y = MaxPool <kernel_shape = [3,3]> (e)"
    assert checked_ir(graph(LAYER, nodes), FuseKernels()).calls == ["map", "reduce"]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    nodes = " ".join(f"t{n + 1} = Softsign (t{n})" for n in range(60))
    assert checked_ir(graph("float[9] t0", nodes, "t60"), FuseKernels()).calls == ["map"] * 3
