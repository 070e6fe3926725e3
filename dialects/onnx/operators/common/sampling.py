"""Where Resize samples its input along one axis, and with which weights."""

import math
from dataclasses import dataclass

import numpy as np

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
NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class ResizedAxis:
    size: int
    output_size: int
    transform: str
    scale: float | None = None
    """None where the ratio of the sizes is meant, which is then applied exactly."""
    region: tuple[float, float] = (0.0, 1.0)

    def coordinates(self) -> Array:
        """The input coordinate of each output."""
        outputs, last = np.arange(self.output_size, dtype=np.float64), self.size - 1
        steps = max(1, self.output_size - 1)
        match self.transform:
            case "asymmetric":
                return self._unscaled(outputs)
            case "tf_half_pixel_for_nn":
                return self._unscaled(outputs + 0.5)
            case "align_corners":
                return outputs * last / steps
            case "pytorch_half_pixel" if self.output_size == 1:
                return outputs
            case "tf_crop_and_resize":
                start, end = self.region
                if self.output_size == 1:
                    return outputs + 0.5 * (start + end) * last
                return start * last + outputs * (end - start) * last / steps
            case "half_pixel_symmetric" if self.scale:
                shift = (self.size - self.output_size / self.scale) / 2
                return shift + self._unscaled(outputs + 0.5) - 0.5
        return self._unscaled(outputs + 0.5) - 0.5

    def outside(self) -> Array:
        """Which outputs take the extrapolation value."""
        at = self._snapped()
        return ((at < 0) | (at > self.size - 1)) & (self.transform == "tf_crop_and_resize")

    def nearest_sources(self, rounding: str) -> Array:
        at = self._snapped()
        rounded = {
            "round_prefer_floor": np.ceil(at - 0.5),
            "round_prefer_ceil": np.floor(at + 0.5),
            "floor": np.floor(at),
            "ceil": np.ceil(at),
        }
        return self._clamped(rounded[rounding])

    def stretch(self, antialias: bool) -> float:
        """How many times wider than usual the filter is."""
        return max(1.0, 1 / (self.scale or self.output_size / self.size)) if antialias else 1.0

    def taps(self, cubic: float | None, antialias: bool, inside_only: bool) -> tuple[Array, Array]:
        """Sources and weights, a row for each output. `cubic` is the coefficient, None linear."""
        stretch = self.stretch(antialias)
        radius = math.ceil((1 if cubic is None else 2) * stretch)
        at = self.coordinates()[:, None]
        sources = np.floor(at) + np.arange(1 - radius, radius + 1)
        weights = _filter(np.abs(sources - at) / stretch, cubic)
        if inside_only:
            weights *= (sources >= 0) & (sources < self.size)
        totals = weights.sum(axis=1, keepdims=True)
        return self._clamped(sources), weights / np.where(totals == 0, 1, totals)

    def _unscaled(self, positions: Array) -> Array:
        return positions / self.scale if self.scale else positions * self.size / self.output_size

    def _snapped(self) -> Array:
        """Coordinates, moved onto a tie that they miss only because scales and regions are float32.

        A scale of 0.6 is stored as 0.60000002, yet output 3 means input 5 and not 4.9999998.
        """
        at = self.coordinates()
        if self.scale is None and self.region == (0.0, 1.0):
            return at
        ties = np.round(at * 2) / 2
        return np.where(np.abs(at - ties) <= (np.abs(at) + 1) * 2.0**-23, ties, at)

    def _clamped(self, sources: Array) -> Array:
        clamped: Array = np.clip(sources, 0, self.size - 1).astype(np.int64)
        return clamped


def _filter(distance: Array, cubic: float | None) -> Array:
    """The triangle filter, or Keys' cubic with the given coefficient."""
    if cubic is None:
        return np.where(distance < 1, 1 - distance, 0.0)
    near = ((cubic + 2) * distance - (cubic + 3)) * distance**2 + 1
    far = cubic * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0.0))
