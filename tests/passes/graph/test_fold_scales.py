import numpy as np
import onnx
import pytest

import stepwell
from simulator.installing import simulated_gpu
from stepwell.passes.graph.fold_scales import FoldScales
from support.models import graph
from support.passes import checked_ir, ir_after

IMAGE = "float[1,4,6,6] x, float[8,4,3,3] w_"
NORM = "float[8] w_scale, float[8] w_shift, float[8] w_mean, float[8] w_pos_variance"
NORMALIZE = "BatchNormalization (c, w_scale, w_shift, w_mean, w_pos_variance)"
ROUNDER = 1.5 * 2**23


def ops_on_activations(ir):
    return ir.count("} -> tensor<1x8x4x4xf32>")


def test_a_bias_and_batch_norm_become_one_op():
    case = graph(f"{IMAGE}, float[8] w_bias, {NORM}", f"c = Conv (x, w_, w_bias)  y = {NORMALIZE}")
    ir = checked_ir(case, FoldScales())
    assert (ops_on_activations(ir_after(case)), ops_on_activations(ir)) == (5, 2)


def test_a_result_with_another_user_is_left_alone():
    case = graph(f"{IMAGE}, float[8,1,1] w_s", "c = Conv (x, w_)  y = Mul (c, w_s)", outputs="y, c")
    assert checked_ir(case, FoldScales()) == ir_after(case)


def test_a_scale_that_varies_over_the_image_is_left_alone():
    case = graph(f"{IMAGE}, float[4] w_s", "c = Conv (x, w_)  y = Mul (c, w_s)")
    assert checked_ir(case, FoldScales()) == ir_after(case)


# The operator and the operand of each step after a product of whole numbers times a power of two.
CHAINS = {
    "a zero divisor": (1, [("Div", [0, -0.0, 1, 3])]),
    "an infinite scale": (1, [("Add", 0.5), ("Mul", [np.inf, -np.inf, 0, 1])]),
    "a large product": (2**-20, [("Mul", [1e38, 3e38, 1, 1])]),
    "an overflow that a scale cannot undo": (1, [("Mul", 3e38), ("Div", 3e38)]),
    "scales whose product underflows": (2**100, [("Mul", [1e-25] * 4), ("Mul", 1e-25)]),
    "a shift that rounds": (1 / 8, [("Add", ROUNDER), ("Sub", [ROUNDER] * 4)]),
    "a shift that absorbs": (1, [("Add", [1e20, 0, -1e20, 1]), ("Add", [-1e20, 0, 1e20, 1])]),
    "an exact quotient": (3, [("Div", 3)]),
}
UFUNCS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def with_weights(case, weights):
    case.model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(array), name) for name, array in weights.items()
    )
    return case.model


@pytest.mark.parametrize(("target", "level"), [("cpu", 1), ("cpu", 3), ("cuda", 3)])
def test_scales_and_shifts_give_the_bits_of_the_graphs_own_order(target, level):
    random = np.random.default_rng(0)
    x, w = (np.float32(random.integers(-9, 10, shape)) for shape in ([5, 16], [16, 4]))
    nodes, weights, feeds, expected = [], {"w": w}, {}, {}
    for n, (unit, steps) in enumerate(CHAINS.values()):
        feeds[f"x{n}"] = x * np.float32(unit)
        nodes.append(f"t{n}_0 = MatMul (x{n}, w)")
        value = feeds[f"x{n}"] @ w
        for k, (op, operand) in enumerate(steps):
            nodes.append(f"t{n}_{k + 1} = {op} (t{n}_{k}, c{n}_{k})")
            weights[f"c{n}_{k}"] = operand
            with np.errstate(all="ignore"):
                value = UFUNCS[op](value, np.float32(operand))
        expected[f"t{n}_{len(steps)}"] = value
    case = graph(", ".join(f"float[5,16] {x}" for x in feeds), " ".join(nodes), ", ".join(expected))
    with simulated_gpu():
        outputs = stepwell.compile(with_weights(case, weights), target, level).run(feeds)
    for chain, (name, wanted) in zip(CHAINS, expected.items(), strict=True):
        np.testing.assert_array_equal(outputs[name], wanted, chain)


def test_batch_norm_with_no_variance_or_a_huge_mean():
    """A mean of 2**24 leaves only the even numbers, and the shift then takes it off again."""
    nodes = "c = Conv (x, w)  y = BatchNormalization <epsilon = 0.0> (c, one, shift, mean, spread)"
    mean, spread = np.float32([0.5, -(2**24)]), np.float32([0, 1])
    weights = {"w": [[[2], [-1]]] * 2, "one": [1, 1], "shift": mean, "mean": mean, "spread": spread}
    model = with_weights(graph("float[1,2,3] x", nodes), weights)
    y = stepwell.compile(model).run({"x": np.float32([[[1, 1, 3], [2, 1, 3]]])})["y"]
    assert y.tolist() == [[[-np.inf, np.inf, np.inf], [0, 0, 4]]]
