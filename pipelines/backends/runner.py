"""Runs a planned module's kernels one at a time, and times them as a model would run them.

In a model, a kernel's input has just been written, and its weights were last read a whole run
ago. So each timed call takes the next stretch of a ring as large as the model's weights. Vectors
stay where they are: they are small, and a Winograd layer's decides which way its tiles go.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from stepwell.pipelines.backends.survey import Call
from stepwell.runtime.memory import Array, allocate, round_up

STRETCH_ALIGNMENT = 128  # a GPU's cache line, and two of a CPU's
_LARGEST_RING = 256 << 20  # beyond any last-level cache

Blocks = Sequence[Array]
"""The arguments of an entry point, as arrays of bytes."""


@dataclass(frozen=True)
class Footprint:
    """The bytes that one run of the whole model goes through."""

    weights: int
    activations: int


class Runner(Protocol):
    def run(self, call: Call, blocks: Blocks) -> None: ...

    def warm_up(self, footprint: Footprint) -> None:
        """Undo what compiling did to the caches. It comes before `time`."""

    def time(self, call: Call, blocks: Blocks, footprint: Footprint) -> float:
        """The seconds of one call. `blocks` are left as they are."""


class Ring:
    def __init__(self, size: int) -> None:
        self.size, self._next = size, 0

    def take(self, size: int) -> int:
        """The offset of the next `size` bytes."""
        start = self._next if self._next + size <= self.size else 0
        self._next = start + round_up(size, STRETCH_ALIGNMENT)
        return start


def ring_size(model_bytes: int, needed: int) -> int:
    return max(min(model_bytes, _LARGEST_RING), needed)


def zeroed_block(size: int) -> Array:
    block = allocate(size, "stepping through the kernels")
    block[:] = 0
    return block
