import re

from stepwell.passes.cpu.schedule.pack_weights import PackWeights
from support.models import graph
from support.open_sizes import check_sizes
from support.passes import checked_ir, ir_after


def test_a_constant_matrix_is_cut_into_panels_of_whole_vectors():
    ir = checked_ir(graph("float[48,9] x, float[9,190] w_", "y = MatMul (x, w_)"), PackWeights())
    panel = int(re.search(r"\(d1 floordiv (\d+), d2, d1 mod \1\)", ir.text)[1])
    assert panel % 8 == 0
    assert f"tensor<{-(-190 // panel)}x9x{panel}xf32>" in ir


def test_a_matrix_that_is_an_input_is_left_alone():
    case = graph("float[48,9] x, float[9,190] b", "y = MatMul (x, b)")
    assert checked_ir(case, PackWeights()) == ir_after(case)


def test_an_open_depth_is_cut_into_the_groups_of_a_dot_instruction():
    case = graph("uint8[9,k] x, int8[k,24] w", "y = MatMulInteger (x, w)")
    check_sizes(case, [{"k": k} for k in (1, 2, 3, 4, 5, 33)])
