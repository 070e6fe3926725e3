"""The generics that keep each output of a Winograd layer to its own window.

Winograd's transforms mix a whole tile, so every output is rounded in proportion to the tile's
largest values. A tile is therefore *safe* only if none of its windows is far smaller than the
rest, and any other tile is convolved directly. A few *anchor* pixels stand for the windows: each
window holds one, so the least anchor is a lower bound on them all.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.dialects.algorithms.toom_cook import Conv1d
from stepwell.dialects.algorithms.winograd import WinogradLayer
from stepwell.dialects.extents import is_open, least
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Generic, Point, reduce
from stepwell.dialects.scalar import Expr, Index, apply, at_least, minimum, select

ATTRIBUTE = "guard"  # on each of these generics: which it is
PIXEL_ENERGY, TILE_ENERGY, DIRECT, CHOICE = "pixel energy", "tile energy", "direct", "choice"

_WIDEST_RANGE = 8  # of a tile's root mean square over that of an anchor
_NEGLIGIBLE = 2.0**-8  # of the weight that a filter's size and a channel's share would give
_MOST_UNUSUAL = 1 / 8  # of a filter's weights, negligible or whole; in trained ResNets it is 2%
_LEAST_GAIN = 2.0**-100  # keeps the arithmetic on a dead channel clear of subnormals


@dataclass(frozen=True)
class Guard:
    layer: WinogradLayer

    @property
    def limit(self) -> int:
        """A safe tile's energy is less than this many times that of each of its anchors."""
        return _WIDEST_RANGE**2 * self.layer.points

    @functools.cached_property
    def anchors(self) -> list[tuple[int, int]]:
        """Rows and columns of a tile. A lone anchor might be an outlier, so it gets a second."""
        down, across = self.layer.axes
        anchors = list(itertools.product(_anchors(down), _anchors(across)))
        _, rows, columns = self.layer.grid
        corner = (rows - 1) * down.step, (columns - 1) * across.step
        in_last_tile = {
            (least(corner[0] + i, self.last_anchor[0]), least(corner[1] + j, self.last_anchor[1]))
            for i, j in anchors
        }
        has_two = len(in_last_tile) > 1 and not is_open(*self.last_anchor)
        return anchors if has_two else [(_centre(down), _centre(across)), *anchors]

    @property
    def last_anchor(self) -> tuple[int, int]:
        """The centre of the last window. Anchors beyond it would be padding, so they move here."""
        down, across = self.layer.axes
        return (
            (self.layer.height - 1) * down.stride + _centre(down),
            (self.layer.width - 1) * across.stride + _centre(across),
        )

    def pixel_energy(self, image: Tensor, gains: Tensor) -> Generic:
        n, y, x, c = affine.loops(4)
        pixel = image[n, y, x, c]
        return self._stage(PIXEL_ENERGY, image.shape[:3], pixel * pixel * gains[c], image.shape[3])

    def tile_energy(self, pixels: Tensor) -> Generic:
        (n, y, x, i, j), (down, across) = affine.loops(5), self.layer.axes
        term = pixels[n, y * down.step + i, x * across.step + j]
        return self._stage(TILE_ENERGY, self.layer.grid, term, *self.layer.spans)

    def direct(self, image: Tensor, filters: Tensor) -> Generic:
        layer, (n, y, x, k, r, s, c) = self.layer, affine.loops(7)
        pixel = image[n, y * layer.strides[0] + r, x * layer.strides[1] + s, c]
        weight = filters[k // layer.chunk, k % layer.chunk // layer.panel, r, s, c, k % layer.panel]
        return self._stage(DIRECT, layer.shape, pixel * weight, *layer.kernel, layer.channels)

    def choice(self, tiles: Tensor, pixels: Tensor, fast: Tensor, direct: Tensor) -> Generic:
        """Neither NaN nor an infinity is less than anything, so their tiles are never safe."""
        (n, y, x, k), (down, across) = affine.loops(4), self.layer.axes
        row, column = y // down.tile, x // across.tile

        def bounds_the_tile(anchor: tuple[int, int]) -> Expr:
            at = row * down.step + anchor[0], column * across.step + anchor[1]
            moved = (minimum(Index(i), last) for i, last in zip(at, self.last_anchor, strict=True))
            return tiles[n, row, column] < pixels[n, *moved] * self.limit

        is_safe = functools.reduce(Expr.__and__, map(bounds_the_tile, self.anchors))
        chosen = select(is_safe, fast[n, y, x, k], direct[n, y, x, k])
        return replace(self._stage(CHOICE, self.layer.shape, chosen), reduction=None)

    def around(self, fast: Tensor, image: Tensor, filters: Tensor) -> Tensor:
        """`fast` in the safe tiles. `filters` are in panels, and not transformed."""
        pixels = self.pixel_energy(image, _channel_gains(filters)).build()
        tiles, direct = self.tile_energy(pixels).build(), self.direct(image, filters).build()
        return self.choice(tiles, pixels, fast, direct).build()

    def _stage(self, name: str, shape: Sequence[int], term: Expr, *window: int) -> Generic:
        stage = self.layer.stage(tuple(shape), term, *window)
        return replace(stage, attributes={**stage.attributes, ATTRIBUTE: name})


def _centre(axis: Conv1d) -> int:
    return (axis.taps - 1) // 2


def _anchors(axis: Conv1d) -> range:
    """The last tap of the first window, then of the first window that does not hold that one."""
    windows = (axis.taps - 1) // axis.stride + 1
    return range(axis.taps - 1, axis.span, windows * axis.stride)


def _channel_gains(filters: Tensor) -> Tensor:
    """How much of each channel's energy reaches the outputs; NaN if no tile can be safe.

    That is so if a filter is sparse, as an identity or a shift is: its terms may be small whatever
    the anchors hold. And a filter of whole numbers is there to give exact sums.
    """
    chunks, panels, *kernel, channels, lanes = filters.shape
    features, window = (chunks, panels, lanes), (*kernel, channels)

    def weight(feature: Sequence[Affine], tap: Sequence[Affine]) -> Expr:
        return apply("math.absf", filters[*feature[:2], *tap, feature[2]])

    of_channel = reduce(
        "add",
        [channels],
        (chunks, panels, *kernel, lanes),
        lambda at, n: weight((*n[:2], n[-1]), (*n[2:-1], *at)),
    )
    total = reduce("add", [], [channels], lambda _, c: of_channel[c])
    of_feature = reduce("add", features, window, weight)

    def excess(feature: Point, tap: Point) -> Expr:
        share = of_channel[tap[-1]] / at_least(total[()], _LEAST_GAIN)
        due = of_feature[feature] * (_NEGLIGIBLE / math.prod(kernel)) * share
        size = weight(feature, tap)
        is_whole = (size > 0) & (apply("math.floor", size) >= size)
        return select((size < due) | is_whole, share, 0) - share * _MOST_UNUSUAL

    unusual = reduce("add", features, window, excess)

    def gain(channel: Point, feature: Point) -> Expr:
        squared = at_least(of_channel[channel] * of_channel[channel], _LEAST_GAIN)
        return select(unusual[feature] <= 0, squared, math.nan)

    return reduce("add", [channels], features, gain)  # only the gains' ratios matter
