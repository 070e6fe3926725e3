"""Samples images at coordinates that are only known at run time."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stepwell.dialects.builtin import INT64
from stepwell.dialects.extents import most
from stepwell.dialects.ir.affine import Affine, delinearize
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.subscripts import clamped, floor_mod
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.scalar import Const, Expr, Index, apply, at_least, at_most, select

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}

_CUBIC = -0.75
_FAR = 2.0**30  # beyond any image, and exact as an integer


@dataclass(frozen=True)
class Sampler:
    mode: str = "linear"
    """A key of `TAPS`."""
    padding: str = "zeros"
    """What lies outside the image: zeros, border or reflection."""
    mirrors_at_centres: bool = False
    """Whether a reflection is about the centres of the outermost pixels, or about their edges."""

    def sample(
        self, images: Tensor, count: int, coordinates: Callable[[Point], Sequence[Expr]]
    ) -> Tensor:
        """Every channel of each image at `count` points, as a tensor of those three axes.

        `coordinates` takes an image and a point, and is in pixels along each spatial axis.
        """
        batch, channels, *sizes = images.shape
        window = [TAPS[self.mode]] * len(sizes)
        tables, flat = (
            (batch, math.prod(window), count),
            reshape(images, (batch, channels, math.prod(sizes))),
        )

        def taps(at: Point) -> list[tuple[Expr, Expr]]:
            rows = zip(coordinates((at[0], at[2])), delinearize(at[1], window), sizes, strict=True)
            return [self._tap(position, Index(tap), size) for position, tap, size in rows]

        def offset(at: Point) -> Expr:
            """In the flat image. It is negative outside."""
            total: Expr = Const(0, INT64)
            for (pixel, _), size in zip(taps(at), sizes, strict=True):
                total = select((pixel >= 0) & (pixel < size), total * size + pixel, -1)
            return total

        # Channels share these tables.
        offsets = compute(tables, offset)
        weights = compute(
            tables, lambda at: functools.reduce(Expr.__mul__, [w for _, w in taps(at)])
        )

        def pixel(at: Point, tap: Point) -> Expr:
            found = offsets[at[0], *tap, at[2]]
            return select(found >= 0, flat[*at[:2], at_least(found, 0)], 0)

        def term(at: Point, tap: Point) -> Expr:
            return pixel(at, tap) * cast(weights[at[0], *tap, at[2]], images.dtype)

        if self.mode == "nearest":
            return compute((batch, channels, count), lambda at: pixel(at, (Affine(),)))
        return reduce("add", (batch, channels, count), tables[1:2], term)

    def _tap(self, position: Expr, tap: Expr, size: int) -> tuple[Expr, Expr]:
        """One of the pixels around `position`, and its weight."""
        position = at_most(at_least(position, -_FAR), _FAR)
        if self.mode == "nearest":
            nearest = cast(apply("math.roundeven", position), INT64)
            return self._padded(nearest, size), Const(1, position.dtype)
        whole, step = apply("math.floor", position), tap - (TAPS[self.mode] // 2 - 1)
        distance = apply("math.absf", position - whole - cast(step, position.dtype))
        weight = 1 - distance if self.mode == "linear" else _cubic(distance)
        return self._padded(cast(whole, INT64) + step, size), weight

    def _padded(self, pixel: Expr, size: int) -> Expr:
        if self.padding == "zeros":
            return pixel
        if self.padding == "border" or size == 1:
            return clamped(pixel, size)
        last = 2 * size - 1 - self.mirrors_at_centres
        phase = floor_mod(pixel, most(1, 2 * (size - self.mirrors_at_centres)))
        return select(phase < size, phase, last - phase)


def _cubic(distance: Expr) -> Expr:
    """Keys' filter, for distances up to 2."""
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    far = _CUBIC * (distance - 1) * (distance - 2) * (distance - 2)
    return select(distance <= 1, near, far)
