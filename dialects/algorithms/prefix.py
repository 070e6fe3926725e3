"""Running sums and products in linear time, as a few reductions over short blocks."""

import math

from stepwell.dialects.ir.affine import ceil_div
from stepwell.dialects.ir.tensor import Pad, Slice, Tensor, reshape
from stepwell.dialects.linalg import Point, Reduction, compute, reduce
from stepwell.dialects.scalar import Expr, Index, arithmetic, select

_BLOCK = 16


def running_total(kind: str, source: Tensor, axis: int, exclusive: bool = False) -> Tensor:
    """The add, mul, max or min of each element and those before it; or of those alone."""
    if not source.size:
        return source
    shape = source.shape
    lines = reshape(source, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    return reshape(_along_lines(kind, lines, exclusive), shape)


def _along_lines(kind: str, lines: Tensor, exclusive: bool) -> Tensor:
    """Along the middle one of three axes. Each block starts from the total of those before it."""
    outer, length, inner = lines.shape
    count, identity = ceil_div(length, _BLOCK), Reduction.of(kind, lines.dtype).identity
    size = ceil_div(length, count)
    padded = Pad(lines, (0, 0, 0), (0, count * size - length, 0), identity).build()
    blocks = reshape(padded, (outer, count, size, inner))

    def earlier(at: Point, other: Point) -> Expr:
        counts = Index(at[2] - other[0]) >= int(exclusive)
        return select(counts, blocks[at[0], at[1], *other, at[3]], identity)

    result = local = reduce(kind, blocks.shape, [size], earlier)
    if count > 1:
        totals = reduce(
            kind, (outer, count, inner), [size], lambda at, n: blocks[at[0], at[1], *n, at[2]]
        )
        carried = _along_lines(kind, totals, exclusive=True)
        result = compute(
            blocks.shape, lambda at: arithmetic(kind, carried[at[0], at[1], at[3]], local[at])
        )
    return Slice(reshape(result, padded.shape), (0, 0, 0), lines.shape, (1, 1, 1)).build()
