"""Runs a specimen's kernels, and times them with the caches as a model would leave them.

In a model, a kernel's input has just been written, and its weights were last read a whole run
ago. So each timed call takes the next stretch of a ring as large as the model's weights. Vectors
stay where they are: they are small, and a Winograd layer's decides which way its tiles go.
"""

import functools
import time
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.device import Gpu
from stepwell.dialects.machine import CACHE_LINE, Machine
from stepwell.pipelines.objects import build_program
from stepwell.pipelines.pipeline import Pipeline
from stepwell.pipelines.ptx import build_cuda_program
from stepwell.pipelines.stepping import Blocks, CpuKernels, GpuKernels, Kernels
from stepwell.pipelines.survey import Call
from stepwell.runtime.cuda.device import Device, Memory
from stepwell.runtime.cuda.program import Launch
from stepwell.runtime.cuda.resident import upload
from stepwell.runtime.cuda.streams import Event
from stepwell.runtime.memory import Array, address_of, allocate, round_up

_LARGEST_RING = 256 << 20  # beyond any last-level cache
_LARGEST_CACHED_RING = 64 << 20
_STRETCH_ALIGNMENT = 128  # a GPU's cache line, and two of a CPU's
_GPU_REPEATS = 8


@dataclass(frozen=True)
class Footprint:
    """The bytes that one run of the whole model goes through."""

    weights: int
    activations: int


class Rig(Kernels, Protocol):
    def warm_up(self, footprint: Footprint) -> None:
        """Undo what compiling did to the caches."""

    def time(self, call: Call, blocks: Blocks, footprint: Footprint) -> float:
        """The seconds of one call. `blocks` are left as they are."""


def build_rig(module: ir.Module, pipeline: Pipeline, device: int) -> Rig:
    if Gpu.is_attached_to(module):
        return _GpuRig(build_cuda_program(module, pipeline), device)
    return _CpuRig(build_program(module, pipeline), Machine.of(module).threads)


class _Ring:
    def __init__(self, size: int) -> None:
        self.size, self._next = size, 0

    def take(self, size: int) -> int:
        """The offset of the next `size` bytes."""
        start = self._next if self._next + size <= self.size else 0
        self._next = start + round_up(size, _STRETCH_ALIGNMENT)
        return start


class _HostRing(_Ring):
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


def _ring_size(model_bytes: int, needed: int) -> int:
    return max(min(model_bytes, _LARGEST_RING), needed)


class _CpuRig(CpuKernels):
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
        launch = self.bound(call, addresses)
        started = time.perf_counter()
        launch()
        return time.perf_counter() - started

    @staticmethod
    def _room(call: Call, model_bytes: int, of_weights: bool) -> int:
        """Operands that are written must not wrap round onto those that are read."""
        sizes = [
            round_up(o.size, _STRETCH_ALIGNMENT)
            for o in call.operands
            if (o.block == 0) == of_weights
        ]
        return _ring_size(model_bytes, max(sizes, default=0) if of_weights else 2 * sum(sizes))


class _GpuRig(GpuKernels):
    """Launches are timed several to a graph, as a model's are, by events on the device."""

    def warm_up(self, footprint: Footprint) -> None:
        self._mirrors: list[Memory] = []

    def time(self, call: Call, blocks: Blocks, footprint: Footprint) -> float:
        stream, largest = self.launcher.stream, max(each.size for each in call.operands)
        with self.device.current():
            self._mirrors = self._mirrors or [self._mirror(block) for block in blocks]
            ring, memory = _device_ring(self.device, _ring_size(footprint.weights, largest))
            launches = [self._launch(call, ring, len(blocks)) for _ in range(_GPU_REPEATS)]
            graph = self.launcher.capture(launches, [m.address for m in (*self._mirrors, memory)])
            start, end = (Event(self.device, timed=True) for _ in range(2))
            start.record(stream)
            graph.replay(stream)
            end.record(stream)
            return end.seconds_since(start) / _GPU_REPEATS

    def _mirror(self, block: Array) -> Memory:
        memory = Memory(self.device, block.size, "a kernel's operands")
        upload(memory.address, block, self.launcher.stream)
        return memory

    @staticmethod
    def _launch(call: Call, ring: _Ring, ring_block: int) -> Launch:
        """Floats of any value take a GPU the same time, so the ring is never filled."""
        places = [
            (ring_block, ring.take(o.size))
            if o.block == 0 and o.dtype.kind == "f" and not o.is_vector
            else (o.block, o.offset)
            for o in call.operands
        ]
        return Launch(call.kernel, tuple(places))


@functools.lru_cache(maxsize=1)
def _device_ring(device: Device, size: int) -> tuple[_Ring, Memory]:
    return _Ring(size), Memory(device, size, "weights")
