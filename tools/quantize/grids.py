"""Scales and zero points: uint8 for a tensor, and symmetric int8 for each feature's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell.runtime.memory import Array
from stepwell.tools.quantize.plan import QuantizedOp
from stepwell.tools.quantize.ranges import LEVELS, Range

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


def choose_grids(ops: Sequence[QuantizedOp], ranges: Mapping[str, Range]) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    for op in ops:
        for name in op.operands:
            grids.setdefault(name, Grid.covering(*ranges[name]))
        for name in op.results:
            own = Grid.covering(*ranges[name], op.ceiling)
            grids[name] = grids[op.operands[0]] if op.keeps_scale else own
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


def round_weights(weights: Array, scales: Array, axis: int) -> Array:
    """Up or down, so that the errors of each window cancel, and those of each feature too.

    Neighbouring pixels are alike, and inputs share a mean, so errors that lean one way would add
    up in the result. This is the idea of SQuant (Guo and others, 2022), and needs no data.
    """
    by_feature = np.moveaxis(weights, axis, 0)
    exact = by_feature.reshape(*by_feature.shape[:2], -1) / scales[:, None, None].astype(np.float64)
    exact = exact.clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    windows = exact.sum(axis=-1)
    rounded = _rounded_to_totals(exact, _rounded_to_totals(windows, np.rint(windows.sum(axis=-1))))
    return np.moveaxis(rounded.astype(np.int8).reshape(by_feature.shape), 0, axis)


def _rounded_to_totals(values: Array, totals: Array) -> Array:
    """Along the last axis, those with the largest fractions go up, until the sum is the total."""
    if values.shape[-1] == 1:
        return totals[..., None]
    floors: Array = np.floor(values)
    ranks = np.argsort(np.argsort(floors - values, kind="stable"))
    goes_up: Array = (ranks < (totals - floors.sum(axis=-1))[..., None]) & (floors < values)
    return floors + goes_up
