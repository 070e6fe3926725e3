"""Runs and times a CPU's kernels one at a time."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p

import numpy as np

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.targets.machine import CACHE_LINE
from stepwell.passes.cpu.lower.add_launchers import WORKSPACE
from stepwell.pipelines.backends.runner import (
    STRETCH_ALIGNMENT,
    Blocks,
    Footprint,
    Ring,
    ring_size,
    zeroed_block,
)
from stepwell.pipelines.backends.survey import Call
from stepwell.runtime.cpu.linker import LinkedCode
from stepwell.runtime.cpu.pool import shared_pool
from stepwell.runtime.cpu.program import Program
from stepwell.runtime.memory import Array, address_of, allocate, round_up
from stepwell.runtime.process.timing import seconds_of

_LARGEST_CACHED_RING = 64 << 20
_Launcher = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)
_WorkspaceSize = ctypes.CFUNCTYPE(c_int64, c_void_p, c_int64)


class _HostRing(Ring):
    """Full of ordinary floats, so that any stretch of it will do as weights."""

    def __init__(self, size: int, purpose: str) -> None:
        super().__init__(size)
        self.memory = allocate(round_up(size), purpose)
        floats, pattern = self.memory.view(FLOAT32), np.linspace(-1, 1, 1 << 16, dtype=FLOAT32)
        for start in range(0, floats.size, pattern.size):
            floats[start : start + pattern.size] = pattern[: floats.size - start]

    def stretch(self, size: int) -> Array:
        return self.memory[self.take(size) :][:size]


_host_ring = functools.lru_cache(maxsize=4)(_HostRing)


class CpuRunner:
    def __init__(self, program: Program) -> None:
        self._threads = threads = program.threads
        self._code = LinkedCode([*program.objects, program.pool_object])
        sizes = filter(None, [program.manifest.scratch, program.manifest.prepare_scratch])
        self._workspace = zeroed_block(max(each.total(threads) - each.arena for each in sizes))
        self._pool = shared_pool(threads, program.pool_object, layout=program.pool_layout)

    def run(self, call: Call, blocks: Blocks) -> None:
        self._bound(
            call, [address_of(blocks[each.block]) + each.offset for each in call.operands]
        )()

    def _bound(self, call: Call, addresses: Sequence[int]) -> Callable[[], None]:
        """The kernel on operands at those addresses, with nothing left to look up."""
        launcher = _Launcher(self._code.address(call.kernel))
        words = [*addresses, *call.sizes]
        buffers = (c_int64 * len(words))(*words)
        if call.sizes:
            size_of = _WorkspaceSize(self._code.address(call.kernel + WORKSPACE))
            if (needed := size_of(buffers, self._threads)) > self._workspace.size:
                self._workspace = zeroed_block(needed)
        return functools.partial(launcher, buffers, address_of(self._workspace), self._pool)

    def warm_up(self, footprint: Footprint) -> None:
        for purpose, size in vars(footprint).items():
            if size <= _LARGEST_CACHED_RING:
                _host_ring(size, purpose).memory[::CACHE_LINE].sum()

    def time(self, call: Call, blocks: Blocks, footprint: Footprint) -> float:
        weights = _host_ring(self._room(call, footprint.weights, of_weights=True), "weights")
        arena = _host_ring(self._room(call, footprint.activations, of_weights=False), "activations")
        addresses = []
        for operand in call.operands:
            place = original = blocks[operand.block][operand.offset :][: operand.size]
            if operand.block:
                place = arena.stretch(operand.size)
                if not operand.is_written:
                    place[:] = original
            elif operand.dtype == FLOAT32 and not operand.is_vector:
                place = weights.stretch(operand.size)
            addresses.append(address_of(place))
        return seconds_of(self._bound(call, addresses))

    @staticmethod
    def _room(call: Call, model_bytes: int, of_weights: bool) -> int:
        """Operands that are written must not wrap round onto those that are read."""
        sizes = [
            round_up(o.size, STRETCH_ALIGNMENT)
            for o in call.operands
            if (o.block == 0) == of_weights
        ]
        return ring_size(model_bytes, max(sizes, default=0) if of_weights else 2 * sum(sizes))
