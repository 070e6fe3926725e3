from stepwell.passes.graph.fold_scales import FoldScales
from support.models import graph
from support.passes import checked_ir, ir_after

IMAGE = "float[1,4,6,6] x, float[8,4,3,3] w_"
NORM = "float[8] w_scale, float[8] w_shift, float[8] w_mean, float[8] w_pos_variance"
NORMALIZE = "BatchNormalization (c, w_scale, w_shift, w_mean, w_pos_variance)"


def ops_on_activations(ir):
    return ir.count("} -> tensor<1x8x4x4xf32>")


def test_batch_norm_becomes_new_filters_and_one_bias():
    case = graph(f"{IMAGE}, float[8] w_bias, {NORM}", f"c = Conv (x, w_, w_bias)  y = {NORMALIZE}")
    ir = checked_ir(case, FoldScales())
    assert (ops_on_activations(ir_after(case)), ops_on_activations(ir)) == (5, 2)
    assert ir.count("} -> tensor<8x4x3x3xf32>") == 1


def test_a_scale_after_a_matrix_product_moves_into_its_columns():
    case = graph(
        "float[3,5] x, float[5,7] w_, float[7] w_s", "p = MatMul (x, w_)  y = Mul (w_s, p)"
    )
    ir = checked_ir(case, FoldScales())
    assert ir.count("} -> tensor<3x7xf32>") == ir.count("} -> tensor<5x7xf32>") == 1


def test_a_result_with_another_user_is_left_alone():
    case = graph(f"{IMAGE}, {NORM}", f"c = Conv (x, w_)  y = {NORMALIZE}", outputs="y, c")
    assert checked_ir(case, FoldScales()) == ir_after(case)


def test_a_scale_that_varies_over_the_image_is_left_alone():
    case = graph(f"{IMAGE}, float[4] w_s", "c = Conv (x, w_)  y = Mul (c, w_s)")
    assert checked_ir(case, FoldScales()) == ir_after(case)


def test_a_division_by_zero_is_not_spread_over_the_sum():
    nodes = "c = Conv (x, w_)  zero = Constant <value_float = 0.0> ()  y = Div (c, zero)"
    case = graph(IMAGE, nodes)
    assert checked_ir(case, FoldScales()) == ir_after(case)
