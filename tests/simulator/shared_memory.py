"""Shared memory that starts as NaN, and notices accesses that no barrier has put in order."""

import numpy as np

from simulator import require

BASE = 1024  # its address, after the part that the driver reserves
POISON = 0xFF  # NaN as float16 and as float32
_PENDING = np.iinfo(np.int32).max
_MOST_MBARRIERS = 16


class SharedMemory:
    """Each warp and each mbarrier has a clock. A warp knows the times that it has waited for.

    The blocks all make the same accesses, so the history is kept for the first one. The lanes of
    a warp are taken to be in step.
    """

    def __init__(self, blocks, size, warps):
        self.size, self.warps = size, warps
        self.bytes = np.full((blocks, -(-size // 16) * 16), POISON, np.uint8)
        self._known = np.eye(warps, warps + _MOST_MBARRIERS, dtype=np.int32)
        self._writer, self._written = np.zeros((2, size), np.int32)
        self._read = np.zeros((warps, size), np.int32)
        self._mbarriers = {}

    def barrier(self):
        self._known[:] = self._known.max(axis=0)
        self._known[:, : self.warps] += np.eye(self.warps, dtype=np.int32)

    def read(self, warp, places, pending=False):
        self._require_written_before(warp, places)
        self._read[warp, places] = _PENDING if pending else self._known[warp, warp]

    def write(self, warp, places, pending=False):
        self._require_written_before(warp, places)
        done = self._read[:, places] <= self._known[warp, : self.warps, None]
        require(done.all(), "race: shared memory is overwritten while a warp may still read it")
        self._writer[places] = warp
        self._written[places] = _PENDING if pending else self._known[warp, warp]

    def finish_read(self, warp, places):
        self._read[warp, places] = self._known[warp, warp]

    def finish_write(self, warp, places):
        self._written[places] = self._known[warp, warp]

    def _require_written_before(self, warp, places):
        require(((places >= 0) & (places < self.size)).all(), "out of bounds in shared memory")
        written = self._written[places]
        require(
            (written != _PENDING).all(), "race: shared memory is used while a copy is in flight"
        )
        known = self._known[warp, self._writer[places]]
        require(
            (written <= known).all(), "race: shared memory is used with no barrier after its write"
        )

    def new_mbarrier(self, warp, place, arrivals):
        require(place % 8 == 0, "a misaligned mbarrier")
        self.write(warp, place + np.arange(8))
        self._mbarriers[place] = Mbarrier(self.warps + len(self._mbarriers), arrivals)

    def mbarrier(self, warp, place):
        self.read(warp, place + np.arange(8))
        require(place in self._mbarriers, "an mbarrier is used before it is initialised")
        return self._mbarriers[place]

    def write_through(self, mbarrier, warp, places):
        """Only a warp that has waited for the mbarrier's current phase may use these bytes."""
        self.write(warp, places)
        self._writer[places], self._written[places] = mbarrier.clock, mbarrier.phases + 1
        mbarrier.count(arrivals=0, expected_bytes=-places.size)

    def observe(self, mbarrier, warp):
        self._known[warp, mbarrier.clock] = mbarrier.phases


class Mbarrier:
    def __init__(self, clock, arrivals):
        self.clock, self.phases = clock, 0
        self._each_phase = self._arrivals = arrivals
        self._bytes = 0

    def count(self, arrivals, expected_bytes):
        self._arrivals, self._bytes = self._arrivals - arrivals, self._bytes + expected_bytes
        require(self._arrivals >= 0, "too many arrivals at an mbarrier")
        if self._arrivals == self._bytes == 0:
            self._arrivals, self.phases = self._each_phase, self.phases + 1
