"""Finds a Winograd tile's image, row and column from its number."""

from collections.abc import Sequence

from stepwell.dialects.builtin import INT64
from stepwell.dialects.extents import Extent, is_open
from stepwell.dialects.ir.affine import Affine, delinearize
from stepwell.dialects.ir.vector import Builder


class TileGrid:
    """Dividing by an open extent is slow, so those places are listed once for each block."""

    def __init__(self, builder: Builder, grid: Sequence[Extent], reach: int) -> None:
        """A block, with its prefetches, names no more than `reach` tiles."""
        self._builder, self._grid, self._reach, self._first = builder, grid, reach, Affine()
        self._list = builder.allocate(reach * len(grid), INT64) if is_open(*grid[1:]) else None

    def begin(self, first: Affine) -> None:
        def note(number: Affine) -> None:
            for axis, index in enumerate(delinearize(first + number, self._grid)):
                value = self._builder.as_int64(index)
                self._builder.store(value, self._list, number * len(self._grid) + axis)

        self._first = first
        if self._list is not None:
            self._builder.for_(self._reach, note)

    def place(self, tile: Affine) -> list[Affine]:
        if self._list is None:
            return delinearize(tile, self._grid)
        builder, rank = self._builder, len(self._grid)
        words = (builder.load(self._list, (tile - self._first) * rank + n) for n in range(rank))
        return list(map(builder.from_int64, words))
