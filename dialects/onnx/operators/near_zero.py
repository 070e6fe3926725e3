"""Log1p and Expm1, which keep their precision near zero.

Upstream lowers math.log1p to log(1 + x) and math.expm1 to exp(x) - 1, which do not. These use
Kahan's correction: the rounding error of the value near 1 cancels in a ratio with its logarithm.
"""

import math

from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.scalar import Expr, apply, compare, select


@converts("Log1p")
def log1p(node: Node) -> Tensor:
    def element(x: Expr) -> Expr:
        rounded = 1 + x
        corrected = apply("math.log", rounded) * (x / (rounded - 1))
        return select(compare("eq", rounded, 1) | compare("eq", x, math.inf), x, corrected)

    return node.map(element, node.input())


@converts("Expm1")
def expm1(node: Node) -> Tensor:
    def element(x: Expr) -> Expr:
        rounded = apply("math.exp", x)
        corrected = (rounded - 1) * (x / apply("math.log", rounded))
        near = select(compare("eq", rounded, 1), x, corrected)
        return select((x > -1) & (x < 1), near, rounded - 1)

    return node.map(element, node.input())
