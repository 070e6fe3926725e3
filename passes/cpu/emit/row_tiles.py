"""Covers an open number of rows with register tiles of two heights."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.dialects.extents import Extent, least, most
from stepwell.dialects.ir.affine import Affine, ceil_div
from stepwell.dialects.ir.vector import Builder


@dataclass(frozen=True)
class RowTiles:
    """Full tiles come first, and the last of them may overlap its neighbour.

    Short tiles take the rest. Each of their rows has an address of its own, so that those past
    the end can repeat the last row.
    """

    rows: Extent
    height: int
    is_product: bool
    """Whether an overlap costs enough for short tiles to take its place."""

    @property
    def short_height(self) -> int:
        """Two thirds of a product's tile still keep the multipliers busy."""
        return max(1, 2 * self.height // 3) if self.is_product else 1

    @property
    def full(self) -> Extent:
        if self.height == 1:
            return self.rows
        count = ceil_div(self.rows, self.height)
        spare = (count * self.height - self.rows) // (self.height - self.short_height)
        return most(0, least(count - spare * self.is_product, count * (self.rows // self.height)))

    @property
    def count(self) -> Extent:
        rest = most(0, self.rows - self.full * self.height)
        return self.full + ceil_div(rest, self.short_height)

    def emit(self, builder: Builder, number: Affine, tile: Callable[[list[Affine]], None]) -> None:
        """Give `tile` the rows of the tile with that `number`."""

        def full_tile() -> None:
            first = builder.at_most(number * self.height, self.rows - self.height)
            tile([first + row for row in range(self.height)])

        def short_tile() -> None:
            first = number * self.short_height + self.full * (self.height - self.short_height)
            tile([builder.at_most(first + n, self.rows - 1) for n in range(self.short_height)])

        builder.if_([self.height == 1 or builder.within(number, self.full)], full_tile, short_tile)
