import numpy as np
import onnx
import pytest

import stepwell
from support.models import graph

# The last scale is twice the others, so half of the sums lie on a tie.
NODES = """s = Constant <value_float = 0.3> ()  twice = Constant <value_float = 0.6> ()
    small = Constant <value_float = 0.11> ()  zero = Constant <value = uint8 {128}> ()
    a = DequantizeLinear (x, small)  b = DequantizeLinear (w_, s)  product = MatMul (a, b)
    integers = QuantizeLinear (product, s, zero)  c = DequantizeLinear (integers, s, zero)
    d = DequantizeLinear (skip, s)  total = Add (c, d)  y = QuantizeLinear (total, twice, zero)"""


def test_a_result_does_not_depend_on_who_else_reads_earlier_codes():
    cases = (
        graph("uint8[40,32] x, int8[32,48] w_, uint8[40,48] skip", NODES, o)
        for o in ("y", "y, integers")
    )
    alone, shown = (stepwell.compile(case.model).run(case.feeds)["y"] for case in cases)
    np.testing.assert_array_equal(alone, shown)


@pytest.mark.parametrize(
    ("unit", "steps", "scale"),
    [
        (1, "t = Add (p, bias)", 0),
        (1, "t = Add (p, bias)", -1e-38),
        (1, "s = Add (p, bias)  t = Relu (s)", 1e-42),
        (1, "s = Relu (p)  t = Mul (s, huge)", 2**-10),
        (1 / 8, "s = Add (p, rounder)  t = Add (s, unrounder)", 0.3),
        (2.0**-115, "t = Add (p, bias)", 2.0**-113),
    ],
    ids=["zero", "tiny", "subnormal", "large product", "shifts that round", "all tiny"],
)
def test_extreme_constants_give_the_codes_of_the_graphs_own_order(unit, steps, scale):
    nodes = f"""a = DequantizeLinear (x, unit)  b = DequantizeLinear (w_, one)  p = MatMul (a, b)
        {steps}  zero = Constant <value = int8 {{3}}> ()  y = QuantizeLinear (t, scale, zero)"""
    case = graph("int8[6,8] x, int8[8,16] w_", nodes)
    constants = {"unit": unit, "one": 1, "scale": scale, "huge": 1e36}
    constants |= {"bias": np.arange(-7.5, 8) * 9 * unit}
    constants |= {"rounder": 1.5 * 2**23, "unrounder": -1.5 * 2**23}
    for name, value in constants.items():
        case.model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    plain, folded = (stepwell.compile(case.model, opt_level=n).run(case.feeds) for n in (0, 3))
    assert len(np.unique(plain["y"])) > 1
    np.testing.assert_array_equal(folded["y"], plain["y"])
