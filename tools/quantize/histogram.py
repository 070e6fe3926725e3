"""The values that a tensor has taken, in a fixed amount of memory."""

import math
from dataclasses import dataclass, field

import numpy as np

from stepwell.runtime.memory import Array

BINS = 8192
LEAST_EXPONENT = -100


@dataclass
class Histogram:
    """Equal bins from -2**exponent to 2**exponent. Zeros, which are exact, are not counted.

    When a larger value comes, whole bins merge. So one pass is enough, and the order of the
    samples does not matter.
    """

    low: float = 0.0
    high: float = 0.0
    """The extremes, and zero."""
    exponent: int = LEAST_EXPONENT
    counts: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))

    @property
    def edges(self) -> Array:
        return np.linspace(-1, 1, BINS + 1) * 2.0**self.exponent

    def add(self, values: Array) -> None:
        """The values must be finite."""
        self.low = float(values.min(initial=self.low))
        self.high = float(values.max(initial=self.high))
        if largest := max(-self.low, self.high):
            self._widen(math.frexp(largest)[1])
        scaled = values.reshape(-1) * np.float32(BINS / 2 * 2.0**-self.exponent)
        self.counts += np.bincount(np.floor(scaled).astype(np.intp) + BINS // 2, minlength=BINS)
        self.counts[BINS // 2] -= values.size - np.count_nonzero(values != 0)

    def _widen(self, exponent: int) -> None:
        if exponent > self.exponent:
            shift = min(exponent - self.exponent, BINS.bit_length())
            merged = np.zeros_like(self.counts)
            np.add.at(merged, ((np.arange(BINS) - BINS // 2) >> shift) + BINS // 2, self.counts)
            self.exponent, self.counts = exponent, merged
