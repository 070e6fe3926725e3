"""Packs buffers into one block of memory, reusing the space of those that are dead."""

from collections.abc import Iterable
from dataclasses import dataclass

from stepwell.runtime.memory import ALIGNMENT, round_up


@dataclass(eq=False)
class Allocation:
    """`size` bytes that are needed from step `first` to step `last`, both included."""

    size: int
    first: int | None = None
    last: int = 0
    offset: int = 0
    number: int = 0
    """What the IR calls it."""

    def use_at(self, step: int) -> None:
        self.first = step if self.first is None else min(self.first, step)
        self.last = max(self.last, step)

    @property
    def steps(self) -> range:
        return range(0) if self.first is None else range(self.first, self.last + 1)


def assign_offsets(allocations: Iterable[Allocation], alignment: int = ALIGNMENT) -> int:
    """Give each allocation the lowest free offset, largest first. Returns the block's size."""
    live_at: dict[int, list[Allocation]] = {}
    total = 0
    for allocation in sorted(allocations, key=lambda each: -each.size):
        neighbours = {other for step in allocation.steps for other in live_at.get(step, ())}
        allocation.offset = _lowest_gap(allocation.size, neighbours, alignment)
        total = max(total, round_up(allocation.offset + allocation.size, alignment))
        for step in allocation.steps:
            live_at.setdefault(step, []).append(allocation)
    return total


def _lowest_gap(size: int, taken: Iterable[Allocation], alignment: int) -> int:
    offset = 0
    for other in sorted(taken, key=lambda each: each.offset):
        if offset + size <= other.offset:
            break
        offset = max(offset, round_up(other.offset + other.size, alignment))
    return offset
