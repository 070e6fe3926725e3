"""Packs the chosen elements of a tensor together. Their number is an open extent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.dialects.algorithms.prefix import running_total
from stepwell.dialects.algorithms.scatter import Scatter
from stepwell.dialects.algorithms.sorting import LONGEST_ROW
from stepwell.dialects.builtin import INT32, INT64, Shape
from stepwell.dialects.extents import Extent, hint, is_open, provably
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.layout import row_major_strides
from stepwell.dialects.ir.subscripts import last_where
from stepwell.dialects.ir.tensor import Concat, Slice, Tensor, empty, filled, reshape
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.onnx.conversion.cuts import value_and_results
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.dialects.scalar import Const, Expr, Index, arithmetic, select

_LONGEST_SEARCHED = 1 << 12


@dataclass(frozen=True)
class Compaction:
    flags: Tensor
    """Flat, and boolean."""
    count: int
    before: Tensor
    """For each element, how many of those before it are chosen: its place, if it is too."""

    def positions(self) -> Tensor:
        """Of the chosen elements, in order, as int64."""
        size = self.flags.size
        if self.count == 0:
            return empty((0,), INT64)
        # A search is parallel, and folds where the flags are constant, but it gathers many times.
        if is_open(size, self.count):
            return self._scattered()
        if size <= _LONGEST_SEARCHED or self.count * size.bit_length() <= size:
            return self._searched()
        return self._scattered()

    def _searched(self) -> Tensor:
        last, before = self.flags.size - 1, self.before
        return compute(
            [self.count],
            lambda at: last_where(
                lambda n: cast(before[n], INT64) <= Index(at[0]), Const(0, INT64), last, last
            ),
        )

    def _scattered(self) -> Tensor:
        """What is not chosen goes to a spare place at the end."""
        flags, count = self.flags, self.count
        places = compute(
            flags.shape, lambda at: select(flags[at], cast(self.before[at], INT64), count)
        )
        numbers = compute(flags.shape, lambda at: Index(at[0]))
        packed = Scatter(filled([count + 1], Const(0, INT64)), places, numbers, None).build()
        return Slice(packed, (0,), (count,), (1,)).build()


def compact(
    node: Node, flags: Tensor, needed: Sequence[Tensor] = ()
) -> tuple[Compaction, list[Tensor]]:
    """Also gives stand-ins for the node's own tensors that are `needed` after the cut."""
    if provably(flags.size > LONGEST_ROW):
        node.unsupported(f"a choice among {flags.size} elements", "Split the tensor")
    node.require(flags.size <= LONGEST_ROW, f"it chooses among over {LONGEST_ROW:,} elements")
    flags = reshape(flags, [flags.size])
    count = reduce("add", (), flags.shape, lambda _, at: cast(flags[at], INT32))
    if node.main.takes_open_extents:
        known, kept = node.measure(count, hint(flags.size)), list(needed)
    else:
        value, (flags, *kept) = value_and_results(
            node.main.folder, count, [flags, *needed], node.label
        )
        known = int(value)
    ones = compute(flags.shape, lambda at: cast(flags[at], INT32))
    return Compaction(flags, known, running_total("add", ones, 0, exclusive=True)), kept


def packed_rows(flags: Tensor, width: Extent) -> Tensor:
    """For each row along the last axis, the positions of its set flags, and then zeros.

    No row may have more than `width`. What is not chosen goes to a spare place at a row's end.
    """
    *outer, length = flags.shape
    rows = reshape(flags, (count := math.prod(outer), length))
    before = running_total("add", compute(rows.shape, lambda at: cast(rows[at], INT32)), 1, True)

    def place(at: Point) -> Expr:
        return Index(at[0] * (width + 1)) + select(rows[at], cast(before[at], INT64), width)

    places = reshape(compute(rows.shape, place), [rows.size])
    numbers = reshape(compute(rows.shape, lambda at: Index(at[1])), [rows.size])
    packed = Scatter(filled([count * (width + 1)], Const(0, INT64)), places, numbers, None).build()
    kept = Slice(reshape(packed, (count, width + 1)), (0, 0), (count, width), (1, 1)).build()
    return reshape(kept, (*outer, width))


def require_sortable(node: Node, length: Extent) -> None:
    if provably(length > LONGEST_ROW):
        node.unsupported(f"an axis of more than {LONGEST_ROW} elements", "Sort it in parts")
    node.require(length <= LONGEST_ROW, f"it sorts over {LONGEST_ROW:,} elements")


def coordinates(positions: Tensor, shape: Shape) -> Tensor:
    """Of flat positions in a tensor of `shape`, with a row for each axis."""
    if not shape or positions.is_empty:
        return empty((len(shape), positions.size), INT64)

    def row(stride: int, extent: int) -> Tensor:
        return compute(
            (1, positions.size), lambda at: arithmetic("rem", positions[at[1]] / stride, extent)
        )

    return Concat(tuple(map(row, row_major_strides(shape), shape)), 0).build()
