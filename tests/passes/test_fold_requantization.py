import numpy as np

import stepwell
from support.models import graph

# The last scale is twice the others, so half of the sums lie on a tie.
NODES = """s = Constant <value_float = 0.3> ()  twice = Constant <value_float = 0.6> ()
    small = Constant <value_float = 0.11> ()  zero = Constant <value = uint8 {128}> ()
    a = DequantizeLinear (x, small)  b = DequantizeLinear (w_, s)  product = MatMul (a, b)
    codes = QuantizeLinear (product, s, zero)  c = DequantizeLinear (codes, s, zero)
    d = DequantizeLinear (skip, s)  total = Add (c, d)  y = QuantizeLinear (total, twice, zero)"""


def test_a_result_does_not_depend_on_who_else_reads_earlier_codes():
    cases = (
        graph("uint8[40,32] x, int8[32,48] w_, uint8[40,48] skip", NODES, o)
        for o in ("y", "y, codes")
    )
    alone, shown = (stepwell.compile(case.model).run(case.feeds)["y"] for case in cases)
    np.testing.assert_array_equal(alone, shown)
