"""Where Resize samples its input along one axis, and with which weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from stepwell.dialects.builtin import FLOAT64, INT64
from stepwell.dialects.extents import Extent, exact_quotient, is_open, most
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.subscripts import clamped
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.onnx.operators.common.tables import fixed_entries
from stepwell.dialects.scalar import Expr, Index, apply, at_least, compare, number, select
from stepwell.runtime.memory import Array

# The default comes first in each.
TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda at: apply("math.ceil", at - 0.5),
    "round_prefer_ceil": lambda at: apply("math.floor", at + 0.5),
    "floor": lambda at: apply("math.floor", at),
    "ceil": lambda at: apply("math.ceil", at),
}
CEIL_IF_FEWER = "ceil where an axis shrinks, else floor"
WHOLE_AXIS = 0.0, 1.0
_LARGEST_FACTOR = 1 << 12

Real: TypeAlias = float | Expr
"""A number, or a float64 that a run computes."""


def real(value: Real) -> Expr:
    """Of an extent too."""
    return value if isinstance(value, Expr) else number(value, FLOAT64)


@dataclass(frozen=True)
class ResizedAxis:
    size: Extent
    output_size: Extent
    transform: str
    scale: Real | None = None
    """None where the ratio of the sizes is meant, which is then applied exactly."""
    region: tuple[Real, Real] = WHOLE_AXIS

    @property
    def whole_factor(self) -> int | None:
        """How many outputs each input has, where they lie alike around every one."""
        factor = exact_quotient(self.output_size, self.size) if self.size != 0 else None
        if factor is None or is_open(factor) or not 1 <= factor <= _LARGEST_FACTOR:
            return None
        is_periodic = factor == 1 or self.transform not in ("align_corners", "tf_crop_and_resize")
        is_plain = self.scale in (None, factor) and self.region == WHOLE_AXIS
        return factor if is_periodic and is_plain else None

    def repeats(self, rounding: str) -> int | None:
        """How often the nearest sources list each pixel in turn, if that is what they do."""
        if factor := self.whole_factor:
            sources = replace(self, size=2, output_size=2 * factor).nearest_sources(rounding)
            if _holds(sources, np.arange(2).repeat(factor)):
                return factor
        return None

    def is_unchanged(self) -> bool:
        """Whether each output lies on its own pixel, in every call."""
        if self.whole_factor == 1 and self.transform != "tf_half_pixel_for_nn":
            return True
        return self.keeps_pixels(self._coordinates())

    def keeps_pixels(self, positions: Tensor) -> bool:
        is_alike = self.output_size == self.size and not is_open(self.size)
        return is_alike and _holds(positions, np.arange(self.size))

    def outside(self) -> Tensor:
        """Which outputs lie beyond the input."""
        at = self._snapped()
        return compute(at.shape, lambda n: (at[n] < 0) | (at[n] > self.size - 1))

    def nearest_sources(self, rounding: str) -> Tensor:
        at = self._snapped()
        return compute(at.shape, lambda n: self._pixel(self._rounded(at[n], rounding)))

    def stretch(self) -> Real:
        """How many times wider than usual an antialiasing filter is."""
        scale = self.scale
        if scale is None:
            is_fixed = not is_open(self.size, self.output_size)
            scale = (self.output_size if is_fixed else real(self.output_size)) / self.size
        return at_least(1 / scale, 1) if isinstance(scale, Expr) else max(1.0, 1 / scale)

    def radius(self, reach: int, measure: Callable[[Expr], Extent]) -> Extent:
        """Of an antialiasing filter, whose `reach` is stretched."""
        if not isinstance(stretch := self.stretch(), Expr):
            return math.ceil(reach * stretch)
        if self.scale is None:
            return most(reach, (reach * self.size + self.output_size - 1) // self.output_size)
        has_outputs = real(self.output_size) > 0  # a scale that leaves none may be any size
        return measure(select(has_outputs, apply("math.ceil", reach * stretch), 0))

    def taps(
        self, radius: Extent, weight: Callable[[Expr], Expr], inside_only: bool
    ) -> tuple[Tensor, Tensor]:
        """Sources and weights, a row for each output. `weight` is a function of the distance."""
        centres, shape = self._coordinates(), (self.output_size, 2 * radius)

        def source(at: Point) -> Expr:
            return apply("math.floor", centres[at[0]]) + cast(Index(at[1] + 1 - radius), FLOAT64)

        def share(at: Point) -> Expr:
            pixel = source(at)
            value = weight(apply("math.absf", pixel - centres[at[0]]))
            is_inside = (pixel >= 0) & (pixel < self.size)
            return value * cast(is_inside, FLOAT64) if inside_only else value

        return compute(shape, lambda at: self._pixel(source(at))), compute(shape, share)

    def _coordinates(self) -> Tensor:
        """The input coordinate of each output."""
        return compute([self.output_size], lambda at: self._coordinate(cast(Index(at[0]), FLOAT64)))

    def _coordinate(self, output: Expr) -> Expr:
        last, steps = real(self.size - 1), most(1, self.output_size - 1)
        is_alone, centre = real(self.output_size) < 2, self._unscaled(output + 0.5)
        match self.transform:
            case "asymmetric":
                return self._unscaled(output)
            case "tf_half_pixel_for_nn":
                return centre
            case "align_corners":
                return output * last / steps
            case "pytorch_half_pixel":
                return select(is_alone, output, centre - 0.5)
            case "tf_crop_and_resize":
                start, end = map(real, self.region)
                spread = start * last + output * (end - start) * last / steps
                return select(is_alone, 0.5 * (start + end) * last, spread)
            case "half_pixel_symmetric" if self.scale is not None:
                return (real(self.size) - real(self.output_size) / self.scale) / 2 + centre - 0.5
        return centre - 0.5

    def _unscaled(self, position: Expr) -> Expr:
        if self.scale is None:
            return position * self.size / self.output_size
        return position / self.scale

    def _snapped(self) -> Tensor:
        """Coordinates, moved onto a tie that they miss only because scales and regions are float32.

        A scale of 0.6 is stored as 0.60000002, yet output 3 means input 5 and not 4.9999998.
        """
        exact = self._coordinates()

        def snapped(at: Expr) -> Expr:
            tie = apply("math.roundeven", at * 2) / 2
            is_near = apply("math.absf", at - tie) <= (apply("math.absf", at) + 1) * 2.0**-23
            return select(is_near, tie, at)

        if self.scale is None and self.region == WHOLE_AXIS:
            return exact
        return compute(exact.shape, lambda n: snapped(exact[n]))

    def _rounded(self, at: Expr, rounding: str) -> Expr:
        if rounding != CEIL_IF_FEWER:
            return ROUNDINGS[rounding](at)
        is_shrunk = real(self.output_size) < self.size
        return select(is_shrunk, apply("math.ceil", at), apply("math.floor", at))

    def _pixel(self, whole: Expr) -> Expr:
        return clamped(cast(whole, INT64), self.size)


def filter_weight(distance: Expr, cubic: float | None) -> Expr:
    """The triangle filter, or Keys' cubic with the given coefficient."""
    if cubic is None:
        return select(distance < 1, 1 - distance, 0)
    near = ((cubic + 2) * distance - (cubic + 3)) * (distance * distance) + 1
    far = cubic * (((distance - 5) * distance + 8) * distance - 4)
    return select(distance <= 1, near, select(distance < 2, far, 0))


def normalized(weights: Tensor) -> Tensor:
    """With each row's sum at 1, unless it is 0."""
    totals = reduce("add", weights.shape[:1], weights.shape[1:], lambda at, n: weights[*at, *n])

    def element(at: Point) -> Expr:
        return weights[at] / select(compare("eq", totals[at[0]], 0), 1, totals[at[0]])

    return compute(weights.shape, element)


def _holds(table: Tensor, expected: Array) -> bool:
    entries = fixed_entries(table)
    return entries is not None and np.array_equal(entries, expected)
