"""The calibration methods: each picks the range that a tensor's 256 levels will cover."""

import numpy as np

from stepwell.runtime.memory import Array
from stepwell.tools.quantize.histogram import BINS, Histogram

Range = tuple[float, float]

LEVELS = 256
_THRESHOLDS_TRIED = 128
# Flat parts of an image make spikes in a histogram, to resolve which the divergence would give up
# any share of the tail.
_LEAST_KEPT_BY_ENTROPY = 0.999


def choose_range(seen: Histogram, method: str, percentile: float) -> Range:
    """It always holds zero."""
    if method == "minmax" or not seen.counts.any():
        return seen.low, seen.high
    is_entropy = method == "entropy"
    first, end = _least_divergent(seen.counts) if is_entropy else _middle(seen.counts, percentile)
    low, high = np.clip(seen.edges[[first, end]], seen.low, seen.high)
    return min(float(low), 0.0), max(float(high), 0.0)


def _middle(counts: Array, percentile: float) -> tuple[int, int]:
    """The bins that are left when each tail loses what lies beyond the percentile."""
    spared = counts.sum() * (1 - percentile / 100)
    below, above = (np.searchsorted(c.cumsum(), spared, "right") for c in (counts, counts[::-1]))
    return int(below), BINS - int(above)


def _least_divergent(counts: Array) -> tuple[int, int]:
    """The bins within the magnitude at which clipping and rounding lose the least information."""
    half, used = BINS // 2, np.flatnonzero(counts)
    first, end = min(int(used[0]), half), max(int(used[-1]) + 1, half)
    within = (counts[half:] + counts[:half][::-1]).cumsum()
    least = int(np.searchsorted(within, within[-1] * _LEAST_KEPT_BY_ENTROPY)) + 1
    widest = max(half - first, end - half)
    reaches = np.linspace(widest, min(max(least, LEVELS), widest), _THRESHOLDS_TRIED).astype(int)
    spans = [(max(first, half - reach), min(end, half + reach)) for reach in reaches.tolist()]
    return min(spans, key=lambda span: _divergence(counts, *span))


def _divergence(counts: Array, first: int, end: int) -> float:
    """Kullback-Leibler, from the clipped values to what 256 levels keep of those in range."""
    inside = counts[first:end].astype(np.float64)
    clipped = inside.copy()
    clipped[0] += counts[:first].sum()
    clipped[-1] += counts[end:].sum()
    used = clipped > 0
    level = (np.arange(len(inside)) * LEVELS // len(inside))[used]
    rounded = np.bincount(level, inside[used])[level] / np.bincount(level)[level]
    rounded = np.maximum(rounded, 1e-3)  # a level that only clipped values reach
    p, q = clipped[used] / clipped.sum(), rounded / rounded.sum()
    return float(np.sum(p * np.log(p / q)))
