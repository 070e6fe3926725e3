"""Spreads an open arena out, so that the checked mode can put guards between its tensors."""

import contextlib
import mmap
from unittest import mock

from stepwell.dialects.extents import bound
from stepwell.passes.memory import plan_memory
from stepwell.passes.memory.open_arena import OpenArena
from stepwell.passes.memory.plan import Binding, Place
from stepwell.pipelines.manager.pipeline import GRAPH_PHASES, Pipeline
from stepwell.runtime.memory import round_up
from stepwell.runtime.sizes import HEADER

_FENCE_BYTES = 4 * mmap.PAGESIZE


class Fences:
    """For one program. Tensors share slots as they do without it, each flush against a fence.

    Those after a size from data are left open, since earlier kernels have their workspace there.
    """

    def __init__(self, guard):
        self._guard, self._arena = guard, None

    @contextlib.contextmanager
    def planning(self):
        """The cache must not know of such a plan."""
        usual_key = Pipeline.cache_key

        def key(pipeline, phases, *inputs):
            return None if phases == GRAPH_PHASES else usual_key(pipeline, phases, *inputs)

        def arena(*arguments):
            self._arena = _FencedArena(self._guard, *arguments)
            return self._arena

        with (
            mock.patch.object(plan_memory, "OpenArena", arena),
            mock.patch.object(Pipeline, "cache_key", key),
        ):
            yield

    def spans(self, sizes, table):
        """The bytes of the scratch that the call with this table of sizes must not touch."""
        values = dict(zip(sizes.symbols, table[len(HEADER) :].tolist(), strict=False))
        for step in self._arena.instructions:
            if isinstance(step, Binding):
                if isinstance(step.value, Place):
                    break
                values[repr(step.symbol)] = bound(step.value, values)
        starts = (values.get(repr(each)) for each in self._arena.fences)
        return [slice(start, start + _FENCE_BYTES) for start in starts if start is not None]


class _FencedArena(OpenArena):
    def __init__(self, guard, *arguments):
        self._guard, self.fences, self._ends = guard, [], {}
        super().__init__(*arguments)

    def _lay(self, slot):
        if not self.fences:
            self._fence()
        super()._lay(slot)
        self._ends[slot.offset] = self._fence()

    def _fence(self):
        self.fences.append(start := self._named(round_up(self._end, mmap.PAGESIZE), "fence"))
        self._end = start + _FENCE_BYTES
        return start

    def _place(self, allocations):
        super()._place(listed := list(allocations))
        for each in listed if self._guard == "trailing" else ():
            start = self._ends[each.offset] - round_up(each.size, self._alignment)
            each.offset = self._named(start, "slot")
