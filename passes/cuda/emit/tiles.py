"""Which part of a matrix product a block computes, and how its operands lie in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.ir.affine import Affine, ceil_div, delinearize
from stepwell.dialects.ir.gpu import DeviceBuilder
from stepwell.passes.cuda.gemm import PIECES, ROW_BYTES, Gemm
from stepwell.passes.cuda.schedules import GemmSchedule

Conditions = list[ir.Value | bool]
Loops = tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    """Rows are cut into boxes over groups of loops. Columns are cut as one run."""

    gemm: Gemm
    row_groups: Sequence[Loops]
    box: Sequence[int]
    columns: int

    @property
    def counts(self) -> list[int]:
        """Of the batch loops, the boxes along each group, and the tiles of columns.

        Columns come last, so that neighbouring blocks share their rows in the L2 cache.
        """
        nest = self.gemm.nest
        boxes = map(ceil_div, map(nest.count, self.row_groups), self.box)
        tiles = ceil_div(nest.count(self.gemm.columns), self.columns)
        return [*nest.extents_of(self.gemm.batch), *boxes, tiles]


class BlockTile:
    """The running block's tile. A row or column past the end repeats the last real one."""

    def __init__(self, builder: DeviceBuilder, tiling: Tiling) -> None:
        self._builder, self._tiling, self._nest = builder, tiling, tiling.gemm.nest
        *counters, self._column_tile = builder.coordinates(builder.block, tiling.counts)
        self._batch = dict(zip(tiling.gemm.batch, counters, strict=False))
        boxes = zip(counters[len(self._batch) :], tiling.box, strict=True)
        self.first_rows = [number * size for number, size in boxes]
        self.first_column = self._column_tile * tiling.columns

    def row(self, number: Affine) -> tuple[dict[int, Affine], Conditions]:
        """The loops' values at a row of the tile, and whether that row is real."""
        tiling, values = self._tiling, dict[int, Affine]()
        real = [self._builder.within(number, math.prod(tiling.box))]
        offsets = self._builder.coordinates(number, tiling.box)
        for loops, first, offset in zip(tiling.row_groups, self.first_rows, offsets, strict=True):
            found, inside = self._among(first + offset, self._nest.extents_of(loops))
            values |= dict(zip(loops, found, strict=True))
            real.append(inside)
        return values, real

    def column(self, number: Affine, width: int = 1) -> tuple[dict[int, Affine], Conditions]:
        """Like `row`, for the tile's vector `number` of `width` columns."""
        loops = self._tiling.gemm.columns
        *outer, last = self._nest.extents_of(loops)
        position = self._column_tile * (self._tiling.columns // width) + number
        (*found, vector), inside = self._among(position, [*outer, last // width])
        return dict(zip(loops, [*found, vector * width], strict=True)), [inside]

    def point(self, *values: dict[int, Affine]) -> tuple[Affine, ...]:
        """The loops that `values` do not name are the block's batch, or else 0."""
        known = {loop: index for each in (self._batch, *values) for loop, index in each.items()}
        return tuple(known.get(loop, Affine()) for loop in range(len(self._nest.extents)))

    def _among(
        self, position: Affine, extents: Sequence[int]
    ) -> tuple[list[Affine], ir.Value | bool]:
        count = math.prod(extents)
        coordinates = delinearize(self._builder.at_most(position, count - 1), extents)
        return coordinates, self._builder.within(position, count)


class Ring:
    """Stages of both operands in shared memory: the tile's rows, then its columns, 128 bytes each.

    A line's 16-byte pieces are permuted by XOR with its number, so that a column of pieces lies in
    distinct banks. That is also the copy engine's 128-byte swizzle.
    """

    def __init__(self, builder: DeviceBuilder, gemm: Gemm, schedule: GemmSchedule) -> None:
        self._builder, self._gemm, self._stages = builder, gemm, schedule.stages
        self._lines = schedule.rows + schedule.columns
        length = schedule.stages * self._lines * gemm.step_length
        self.memory = builder.shared_buffer(length, gemm.left.dtype)

    @staticmethod
    def size(schedule: GemmSchedule) -> int:
        return schedule.stages * (schedule.rows + schedule.columns) * ROW_BYTES

    def stage(self, step: Affine) -> Affine:
        return step % self._stages

    def offset(self, step: Affine, line: Affine, piece: Affine) -> Affine:
        """In elements."""
        swizzled = self._builder.xor(piece, line % PIECES, PIECES)
        return ((self.stage(step) * self._lines + line) * PIECES + swizzled) * self._gemm.piece

    def line_address(self, step: Affine, line: Affine | int) -> Affine:
        """In bytes."""
        return (self.stage(step) * self._lines + line) * ROW_BYTES
