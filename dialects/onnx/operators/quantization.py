"""QuantizeLinear and DequantizeLinear. Scales and zero points stay weights, unless symmetric."""

import numpy as np

from stepwell.dialects.builtin import FLOAT32, INT8, INT32, UINT8, DType
from stepwell.dialects.extents import equal, is_open
from stepwell.dialects.ir.affine import ceil_div
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.formats import FLOAT_FORMATS, integer_range, working_dtype
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.casting import cast_as_told
from stepwell.dialects.onnx.operators.common.declared_types import declared_dtype
from stepwell.dialects.scalar import Expr, apply, at_least, at_most
from stepwell.dialects.views.quantized import Rounding


@converts("QuantizeLinear")
def quantize(node: Node) -> Tensor:
    source, scale, zero = node.input(0), node.input(1), node.optional(2)
    dtype = declared_dtype(node, zero.dtype if zero else np.dtype(np.uint8), "output_dtype")
    if zero and zero.dtype != dtype:
        node.invalid(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    precision = declared_dtype(node, scale.dtype, "precision")

    def element(at: Point) -> Expr:
        divisor = _rounded(_parameter(node, scale, at), precision)
        ratio = _rounded(_rounded(source[at], precision) / divisor, precision)
        if dtype in (INT8, UINT8) and ratio.dtype == FLOAT32:
            offset = cast(_parameter(node, zero, at), INT32) if zero else None
            symmetric = zero and is_symmetric(node, zero)
            return Rounding(ratio, None if symmetric else offset, dtype == UINT8).integer
        is_whole = working_dtype(dtype).kind != "f"
        value = apply("math.roundeven", ratio) if is_whole else ratio
        if zero:
            value += cast(_parameter(node, zero, at), value.dtype)
        if is_whole:
            low, high = integer_range(dtype)
            value = at_most(at_least(value, low), high)
        return cast_as_told(node, value, dtype)

    return compute(source.shape, element)


@converts("DequantizeLinear")
def dequantize(node: Node) -> Tensor:
    source, scale, zero = node.input(0), node.input(1), node.optional(2)
    dtype = declared_dtype(node, scale.dtype, "output_dtype")
    exact = FLOAT32 if working_dtype(source.dtype).kind == "f" else INT32

    def element(at: Point) -> Expr:
        value = cast(source[at], exact)
        if zero:
            offset = cast(_parameter(node, zero, at), exact)
            value = value if is_symmetric(node, zero) else value - offset
        factor = _rounded(_parameter(node, scale, at), dtype)
        return cast(cast(value, factor.dtype) * factor, dtype)

    return compute(source.shape, element)


def is_symmetric(node: Node, zero: Tensor) -> bool:
    """Whether 8-bit zero points are constant and all 0, and so can be left out.

    Any other costs a sum over the other operand, or a copy in order to pad with it.
    """
    return zero.dtype in (INT8, UINT8) and node.main.folder.holds_zeros(zero)


def _rounded(value: Expr, precision: DType) -> Expr:
    """To `precision` where that is a float, and then in a type that arithmetic is done in."""
    if precision in FLOAT_FORMATS:
        return cast(cast(value, precision), FLOAT32)
    return cast(value, precision if precision.kind == "f" else FLOAT32)


def _parameter(node: Node, values: Tensor, at: Point) -> Expr:
    """The scale or zero point for a point of the input: per tensor, per axis or per block."""
    shape, block = node.input().shape, node.attribute("block_size", 0)
    if values.size == 1 and (not block or values.rank != len(shape)):
        return values[[0] * values.rank]
    if not shape and is_open(values.size):
        return node.single(values, "a scale or zero point")[[0] * values.rank]
    axis = node.axis(node.attribute("axis", 1 if len(shape) > 1 else 0), len(shape))
    problem = (
        f"a scale or zero point of shape {list(values.shape)} does not suit axis {axis} of "
        f"{list(shape)} with block_size {block}"
    )
    node.require(block > 0 or (block == 0 and values.rank == 1), problem)
    if not block:
        node.require(equal(values.size, shape[axis]) | equal(values.size, 1), problem)
        return values[node.broadcast_to(shape[axis : axis + 1], values, [at[axis]])]
    blocks = (*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :])
    node.require_equal(values.shape, blocks, problem)
    return values[*at[:axis], at[axis] // block, *at[axis + 1 :]]
