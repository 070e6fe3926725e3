"""Scales and zero points: uint8 for a tensor, and symmetric int8 for each feature's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell.runtime.memory import Array
from stepwell.tools.quantizing.plan import Step
from stepwell.tools.quantizing.ranges import LEVELS, Range

_LEAST_SCALE = 2.0**-60  # so that the product of two is a normal float32
_LARGEST_WEIGHT = 127
_LARGEST_BIAS = 2.0**30  # which leaves half of an int32 for the sum


@dataclass(frozen=True)
class Grid:
    scale: float
    zero_point: int

    @staticmethod
    def covering(low: float, high: float, ceiling: float = np.inf) -> "Grid":
        """A tensor that was always zero is given the range from 0 to 1."""
        width = min(high - low or 1.0, ceiling)
        scale = float(np.float32(max(width / (LEVELS - 1), _LEAST_SCALE)))
        return Grid(scale, round(-low / scale))


def choose_grids(steps: Sequence[Step], ranges: Mapping[str, Range]) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    for step in steps:
        for name in step.operands:
            grids.setdefault(name, Grid.covering(*ranges[name]))
        for name in step.results:
            own = Grid.covering(*ranges[name], step.ceiling)
            grids[name] = grids[step.operands[0]] if step.keeps_scale else own
    return grids


def weight_scales(weights: Array, axis: int, bias: Array | None, input_scale: float) -> Array:
    """Wide enough that the bias, whose scale is this times the input's, fits its integers too."""
    by_feature = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
    scales = np.abs(by_feature).max(axis=1).astype(np.float64) / _LARGEST_WEIGHT
    scales[scales == 0] = scales.max() or 1 / _LARGEST_WEIGHT
    if bias is not None:
        largest = np.abs(bias.astype(np.float64)).reshape(-1, len(scales)).max(axis=0)
        scales = np.maximum(scales, largest / (input_scale * _LARGEST_BIAS))
    return np.array(np.maximum(scales, _LEAST_SCALE), np.float32)


def on_grid(values: Array, scales: Array, axis: int, dtype: type[np.integer]) -> Array:
    divisors = scales.reshape([-1 if each == axis else 1 for each in range(values.ndim)])
    return np.array(np.rint(values / divisors.astype(np.float64)), dtype)
