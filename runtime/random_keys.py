"""The key from which one call's random operators draw. Compiled code has no state to keep it in."""

import itertools
import os

import numpy as np

from stepwell.runtime.errors import UsageError
from stepwell.runtime.memory import Array


class RandomKeys:
    """A seed and a call's number, for each call in turn. Any number of threads may take them."""

    def __init__(self, seed: int | None = None) -> None:
        self.restart(seed)

    def restart(self, seed: int | None) -> None:
        self.seed, self._calls = require_seed(seed), itertools.count()

    def take(self) -> Array:
        # With no seed each call asks the system, so a forked child shares nothing with its parent.
        seed = int.from_bytes(os.urandom(8)) if self.seed is None else self.seed
        return np.array([seed, next(self._calls)], np.uint64)


def require_seed(seed: object) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise UsageError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
    return int(seed)
