import numpy as np
import pytest

import stepwell
from stepwell.passes.graph.defer_softmax_scale import DeferSoftmaxScale
from support.models import graph
from support.passes import checked_ir, ir_after


def attention(values="float[2,40,8] v", axis=-1, more="", **options):
    nodes = f"p = Softmax <axis = {axis}> (x)  y = MatMul (p, v)  {more}"
    return graph(f"float[2,30,40] x, {values}", nodes, **options)


def test_the_product_is_scaled_in_place_of_the_probabilities():
    last_op = checked_ir(attention(), DeferSoftmaxScale()).text.split("linalg.generic")[-1]
    assert "tensor<2x30x8xf32>, tensor<2x30x1xf32>" in last_op and "arith.mulf" in last_op


@pytest.mark.parametrize(
    "case",
    [
        attention("float[2,40,50] v"),
        graph("float[30,40] x, float[40,8] w_", "p = Softmax (x)  y = MatMul (p, w_)"),
        attention(axis=1),
        attention(more="z = Identity (p)", outputs="y, z"),
        graph("float[30,40] x, float[30,1] f, float[40,8] v", "p = Mul (x, f)  y = MatMul (p, v)"),
    ],
    ids=[
        "a larger result",
        "weights",
        "a sum across rows",
        "another reader",
        "an operand with no bound",
    ],
)
def test_what_is_left_alone(case):
    assert ir_after(case, DeferSoftmaxScale()).text == ir_after(case).text


def test_a_row_that_is_masked_whole_is_nan_and_spoils_no_other():
    case = attention()
    case.feeds["x"][1, 7], case.feeds["x"][0, 3, 5:] = -np.inf, -np.inf
    is_nan = np.isnan(stepwell.compile(case.model).run(case.feeds)["y"])
    assert is_nan[1, 7].all() and is_nan.sum() == 8


def test_the_largest_values_do_not_overflow_before_they_are_scaled():
    case = attention()
    case.feeds["v"][...] = -3e38
    np.testing.assert_allclose(stepwell.compile(case.model).run(case.feeds)["y"], -3e38, 1e-5)


def test_attention_over_no_keys_is_zero():
    source = graph("float[3,keys] x, float[keys,8] v", "p = Softmax (x)  y = MatMul (p, v)").model
    feeds = {"x": np.zeros((3, 0), np.float32), "v": np.zeros((0, 8), np.float32)}
    np.testing.assert_array_equal(stepwell.compile(source).run(feeds)["y"], np.zeros((3, 8)))
