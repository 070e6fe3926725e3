"""Operators on the bits of each element: BitShift and BitCast."""

import numpy as np

from stepwell.dialects.builtin import BOOL
from stepwell.dialects.onnx.node import Node, converts
from stepwell.dialects.onnx.types import to_dtype
from stepwell.dialects.scalar import Apply, Expr, apply, cast, select
from stepwell.dialects.tensor import Tensor


@converts("BitShift")
def bit_shift(node: Node) -> Tensor:
    """LLVM leaves a shift by the type's width or more undefined, so it is never given one."""
    is_left = node.choice("direction", ["LEFT", "RIGHT"]) == "LEFT"

    def element(x: Expr, amount: Expr) -> Expr:
        width = 8 * x.dtype.itemsize
        fits = cast(amount, np.dtype(f"u{x.dtype.itemsize}")) < width
        bounded = select(fits, amount, width - 1)
        if not is_left and x.dtype.kind == "i":
            return apply("arith.shrsi", x, bounded)
        return select(fits, apply("arith.shli" if is_left else "arith.shrui", x, bounded), 0)

    return node.map(element, *node.inputs)


@converts("BitCast")
def bit_cast(node: Node) -> Tensor:
    source, dtype = node.input(), to_dtype(node.attribute("to"), f"the result of {node.label}")
    if dtype.itemsize != source.dtype.itemsize:
        node.invalid(f"{source.dtype} and {dtype} differ in width")
    if dtype == source.dtype:
        return source
    if BOOL in (dtype, source.dtype):
        return node.map(lambda x: cast(x, dtype), source)
    return node.map(lambda x: Apply("arith.bitcast", (x,), dtype), source)
