"""Sums each block of a product with quantised weights in integers, where the model permits it.

The model permits 8-bit activations. They get 16 bits, with a scale for each block: the signed
instruction then needs no correction for zero points, and the error is 256 times smaller.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stepwell.dialects.builtin import FLOAT32, INT16, INT32
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Load, Tensor, reshape
from stepwell.dialects.linalg import compute, reduce
from stepwell.dialects.scalar import Apply, Const, Expr, apply, at_least, bitcast, loops_of
from stepwell.dialects.views.contraction import extended
from stepwell.dialects.views.fields import DEPTH, Field, Matrix, is_constant_over, value_range

PERMISSION = "integer_data"  # an attribute, which the importer writes
_BLOCKS = (128, 64, 32, 16)  # a longer one could overflow
_LARGEST_CODE, _LARGEST_DATUM = 255, 32767
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


@dataclass(frozen=True)
class IntegerBlocks:
    """The weights are `float(integer) * scale`, with one scale for each `block` of the depth."""

    matrix: Matrix
    integer: Expr
    scale: Expr
    block: int
    data: Load

    @staticmethod
    def of(matrix: Matrix, data: Load, depth_loop: int) -> IntegerBlocks | None:
        *others, _ = data.indices
        depth, fields = matrix.shape[DEPTH], {field.value for field in matrix.fields}
        is_last = data.map and data.map[-1].bare_loop == depth_loop
        if not is_last or data.tensor.shape[-1] != depth:
            return None
        if any(depth_loop in loops_of(index) for index in others):
            return None
        match matrix.formula:
            case Apply("arith.mulf", (Apply("arith.sitofp", (integer,)) as real, scale)) if (
                real not in fields and _is_small(integer, fields)
            ):
                for block in (each for each in _BLOCKS if depth % each == 0):
                    if is_constant_over(scale, DEPTH, block, matrix.shape):
                        return IntegerBlocks(matrix, integer, scale, block, data)
        return None

    def codes(self, value: Callable[[Field], Expr]) -> Expr:
        """The integer as an int16, from each field as one."""
        fields = {field.value: field for field in self.matrix.fields}

        def short(node: Expr) -> Expr:
            if node in fields:
                return value(fields[node])
            if isinstance(node, Const):
                return Const(node.value, INT16)
            left, right = map(short, node.children)
            return left - right

        return short(self.integer)

    def term(self, codes: Expr, scale: Expr) -> Expr:
        integers, scales = _quantized(self.data.tensor, self.block)
        *rows, depth = self.data.map or ()
        product = extended(integers[*rows, depth], False) * extended(codes, False)
        return cast(product, FLOAT32) * (scales[*rows, depth // self.block] * scale)


def _is_small(node: Expr, fields: set[Expr]) -> bool:
    """Whether it is a field, or a difference of such, and fits nine bits."""
    is_difference = isinstance(node, Apply) and node.op == "arith.subi" and node not in fields
    if is_difference and not all(_is_small(each, fields) for each in node.children):
        return False
    is_known = is_difference or node in fields or isinstance(node, Const)
    return is_known and max(map(abs, value_range(node))) <= _LARGEST_CODE


def _quantized(data: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """A NaN or an infinity reaches the result through its block's scale."""
    blocks = reshape(data, (*data.shape[:-1], data.shape[-1] // block, block))
    shape, least = blocks.shape[:-1], float(np.finfo(FLOAT32).tiny)
    peaks = reduce("max", shape, [block], lambda at, n: apply("math.absf", blocks[*at, *n]))
    scales = compute(shape, lambda at: at_least(peaks[at] * (1 / _LARGEST_DATUM), least))
    rounded = compute(
        blocks.shape,
        lambda at: cast(bitcast(blocks[at] / scales[at[:-1]] + _ROUNDER, INT32), INT16),
    )
    return reshape(rounded, data.shape), scales
