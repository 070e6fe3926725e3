"""Det, by Gaussian elimination with partial pivoting."""

import math

from stepwell.dialects.builtin import FLOAT64
from stepwell.dialects.extents import equal, is_open
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor, filled, reshape
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.elementwise import absolute
from stepwell.dialects.onnx.operators.reduction import Axes, position_of_extreme
from stepwell.dialects.onnx.regions import LoopBuilder
from stepwell.dialects.scalar import Const, Expr, Index, at_most, compare, select


@converts("Det")
def determinant(node: Node) -> Tensor:
    source = node.input(0, least_rank=2)
    *batch, rows, columns = source.shape
    node.require(equal(rows, columns), f"the matrices of shape {list(source.shape)} are not square")
    size = min(rows, columns, key=is_open)
    matrices = reshape(source, (math.prod(batch), size, size))
    # In float64, a product of pivots does not overflow on its way to a float32.
    product = filled(matrices.shape[:1], Const(1, FLOAT64))
    if is_open(size):
        loop = LoopBuilder(node.main, [matrices, product], size)
        with loop.body():
            updated = _eliminate(*loop.states)
        (_, product), _ = loop.repeat(size, updated)
    else:
        for _ in range(0 if source.is_empty else size):
            matrices, product = _eliminate(matrices, product)
    return reshape(node.map(lambda x: cast(x, source.dtype), product), batch)


def _eliminate(matrices: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
    """Clear the first column, and multiply `product` by the pivot.

    What remains moves up and left, with zeros after it. So every step is the same few kernels.
    """
    count, size, _ = matrices.shape
    column = compute((count, size), lambda at: absolute(matrices[*at, 0]))
    chosen = position_of_extreme(column, Axes(column.shape, [1], keep=False), "max")

    def signed_pivot(at: Point) -> Expr:
        pivot = cast(matrices[at[0], chosen[at], 0], FLOAT64)
        return product[at] * select(chosen[at] > 0, -pivot, pivot)

    def remaining(at: Point) -> Expr:
        matrix, top = at[0], chosen[at[0]]
        below, beside = (at_most(Index(index + 1), size - 1) for index in at[1:])
        row, pivot = select(compare("eq", below, top), 0, below), matrices[matrix, top, 0]
        factor = select(compare("eq", pivot, 0), 0, matrices[matrix, row, 0] / pivot)
        value = matrices[matrix, row, beside] - factor * matrices[matrix, top, beside]
        return select((Index(at[1]) < size - 1) & (Index(at[2]) < size - 1), value, 0)

    return compute(matrices.shape, remaining), compute([count], signed_pivot)
