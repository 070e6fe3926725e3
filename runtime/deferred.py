"""Arrays that stay in their files until they are needed, and leave memory again afterwards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from stepwell.runtime.memory import Array

_BLOCK = 1 << 18  # elements


@dataclass(frozen=True, eq=False)
class Deferred:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[int, int], Array]
    """From the position of one element to that of another, as if the array were flat."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Stored: TypeAlias = Array | Deferred


def loaded(array: Stored) -> Array:
    return array.read(0, array.size).reshape(array.shape) if isinstance(array, Deferred) else array


def elements(array: Stored, start: int, stop: int) -> Array:
    stop = min(stop, array.size)
    if isinstance(array, Deferred):
        return array.read(start, stop)
    return (array.reshape(-1) if array.flags.c_contiguous else array.flat)[start:stop]


def blocks(array: Stored, start: int, stop: int) -> Iterator[tuple[int, Array]]:
    """Those elements, a few at a time, each time with how many came before."""
    for first in range(start, stop, _BLOCK):
        yield first - start, elements(array, first, min(first + _BLOCK, stop))
