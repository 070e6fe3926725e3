"""BitShift."""

import numpy as np

from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.scalar import Expr, select


@converts("BitShift")
def bit_shift(node: Node) -> Tensor:
    """LLVM leaves a shift by the type's width or more undefined, so it is never given one."""
    is_left = node.choice("direction", ["LEFT", "RIGHT"]) == "LEFT"

    def element(x: Expr, amount: Expr) -> Expr:
        width = 8 * x.dtype.itemsize
        fits = cast(amount, np.dtype(f"u{x.dtype.itemsize}")) < width
        bounded = select(fits, amount, width - 1)
        if not is_left and x.dtype.kind == "i":
            return x >> bounded
        return select(fits, x << bounded if is_left else x >> bounded, 0)

    return node.map(element, *node.inputs)
