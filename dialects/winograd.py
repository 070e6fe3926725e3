"""A 3x3 convolution as Winograd's F(m x m, 3 x 3): its matrices, and its three generics."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from stepwell.dialects import affine
from stepwell.dialects.builtin import FLOAT32, Shape
from stepwell.dialects.linalg import Generic, Reduction
from stepwell.dialects.scalar import Expr
from stepwell.dialects.tensor import Tensor
from stepwell.dialects.window import ceil_div
from stepwell.runtime.memory import Array

NOTE = "winograd"  # on each of the three generics: the fields of their WinogradLayer

# Interpolation is at 0, at plus and minus each of these, and at infinity. For a tile of 4,
# 5/8 and 3/2 round four times less than the customary 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5), 6: (1.0, 2.0, 0.5)}
TILES = tuple(_POINTS)


@dataclass(frozen=True)
class Transforms:
    """A tile of output is `output @ ((filter @ g) * (input @ d))`, along each axis."""

    input: Array
    filter: Array
    output: Array


@functools.cache
def transforms(tile: int) -> Transforms:
    """Toom-Cook multiplication, transposed: evaluate at the points, multiply, interpolate."""
    points = np.array([0, *(sign * point for point in _POINTS[tile] for sign in (1, -1))])
    from_roots = np.polynomial.polynomial.polyfromroots
    others = [np.delete(points, n) for n in range(len(points))]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    lagrange = [np.append(from_roots(rest), 0) for rest in others]
    return Transforms(
        input=np.vstack([*lagrange, from_roots(points)]),
        filter=evaluation(3) / np.append(scales, 1)[:, None],
        output=evaluation(tile).T,
    )


@dataclass(frozen=True)
class ConvolutionShape:
    """A 3x3 layer of stride 1. Height and width are the output's."""

    batch: int
    height: int
    width: int
    channels: int
    features: int


@dataclass(frozen=True)
class WinogradLayer:
    """Every decision about one layer. The rewrite makes them, and the emitter only reads them."""

    tile: int
    batch: int
    height: int
    width: int
    channels: int
    features: int
    chunk: int
    """Features whose transformed filters lie together."""
    panel: int
    """Features in one register tile. It divides `chunk`."""

    @property
    def span(self) -> int:
        """The side of the input that a tile reads."""
        return self.tile + 2

    @property
    def grid(self) -> Shape:
        """How many tiles there are along the batch, down and across."""
        return self.batch, ceil_div(self.height, self.tile), ceil_div(self.width, self.tile)

    @property
    def padded_image_shape(self) -> Shape:
        _, down, across = self.grid
        return self.batch, down * self.tile + 2, across * self.tile + 2, self.channels

    @property
    def filter_shape(self) -> Shape:
        """Transformed filters, in the order in which they are read."""
        chunks, panels = ceil_div(self.features, self.chunk), self.chunk // self.panel
        return chunks, self.span, self.span, panels, self.channels, self.panel

    def input_stage(self, image: Tensor, matrix: Tensor) -> Generic:
        n, y, x, a, b, c, i, j = affine.loops(8)
        term = image[n, y * self.tile + i, x * self.tile + j, c] * matrix[a, i] * matrix[b, j]
        return self._stage(
            (*self.grid, self.span, self.span, self.channels), term, self.span, self.span
        )

    def product_stage(self, transformed: Tensor, filters: Tensor) -> Generic:
        n, y, x, a, b, k, c = affine.loops(7)
        weight = filters[k // self.chunk, a, b, k % self.chunk // self.panel, c, k % self.panel]
        shape = (*self.grid, self.span, self.span, self.features)
        return self._stage(shape, transformed[n, y, x, a, b, c] * weight, self.channels)

    def output_stage(self, products: Tensor, matrix: Tensor) -> Generic:
        (n, y, x, k, a, b), m = affine.loops(6), self.tile
        term = products[n, y // m, x // m, a, b, k] * matrix[y % m, a] * matrix[x % m, b]
        shape = self.batch, self.height, self.width, self.features
        return self._stage(shape, term, self.span, self.span)

    def _stage(self, shape: Shape, term: Expr, *window: int) -> Generic:
        return Generic(shape, term, window, Reduction.of("add", FLOAT32), {NOTE: vars(self)})
