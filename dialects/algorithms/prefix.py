"""Running sums and products in linear time, as a few reductions over short blocks."""

import math

from stepwell.dialects.extents import exceeds_one, is_open, least
from stepwell.dialects.ir.affine import ceil_div
from stepwell.dialects.ir.tensor import Pad, Slice, Tensor, reshape
from stepwell.dialects.linalg import Point, Reduction, compute, reduce
from stepwell.dialects.scalar import Expr, Index, arithmetic, select

_BLOCK = 16
_OPEN_BLOCKS = 16, 64, 256  # for an open length; what is left of it then is one block


def running_total(kind: str, source: Tensor, axis: int, exclusive: bool = False) -> Tensor:
    """The add, mul, max or min of each element and those before it; or of those alone."""
    if source.is_empty:
        return source
    shape = source.shape
    lines = reshape(source, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    return reshape(_along_lines(kind, lines, exclusive), shape)


def _along_lines(kind: str, lines: Tensor, exclusive: bool, level: int = 0) -> Tensor:
    """Along the middle one of three axes. Each block starts from the total of those before it."""
    outer, length, inner = lines.shape
    (count, size), identity = _blocks(length, level), Reduction.of(kind, lines.dtype).identity
    padded = Pad(lines, (0, 0, 0), (0, count * size - length, 0), identity).build()
    blocks = reshape(padded, (outer, count, size, inner))

    def earlier(at: Point, other: Point) -> Expr:
        counts = Index(at[2] - other[0]) >= int(exclusive)
        return select(counts, blocks[at[0], at[1], *other, at[3]], identity)

    result = local = reduce(kind, blocks.shape, [size], earlier)
    if exceeds_one(count):
        totals = reduce(
            kind, (outer, count, inner), [size], lambda at, n: blocks[at[0], at[1], *n, at[2]]
        )
        carried = _along_lines(kind, totals, True, level + 1)
        result = compute(
            blocks.shape, lambda at: arithmetic(kind, carried[at[0], at[1], at[3]], local[at])
        )
    return Slice(reshape(result, padded.shape), (0, 0, 0), lines.shape, (1, 1, 1)).build()


def _blocks(length: int, level: int) -> tuple[int, int]:
    """How many there are, and their size."""
    if not is_open(length):
        count = ceil_div(length, _BLOCK)
        return count, ceil_div(length, count)
    if level == len(_OPEN_BLOCKS):
        return 1, length
    return ceil_div(length, _OPEN_BLOCKS[level]), least(length, _OPEN_BLOCKS[level])
