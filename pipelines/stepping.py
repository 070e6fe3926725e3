"""Runs a planned module one kernel at a time, on memory that Python can look at in between."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_void_p
from dataclasses import replace
from typing import Protocol

import numpy as np
from mlir import ir

from stepwell.dialects import control, func
from stepwell.dialects.device import Gpu
from stepwell.dialects.func import Function
from stepwell.pipelines.objects import build_program
from stepwell.pipelines.pipeline import Pipeline
from stepwell.pipelines.ptx import build_cuda_program
from stepwell.pipelines.survey import Call, survey
from stepwell.runtime.cpu.linker import LinkedCode
from stepwell.runtime.cpu.pool import shared_pool
from stepwell.runtime.cuda.device import Memory, open_device
from stepwell.runtime.cuda.driver import call as call_driver
from stepwell.runtime.cuda.launching import Launcher
from stepwell.runtime.cuda.program import CudaProgram, Launch
from stepwell.runtime.cuda.resident import download, upload
from stepwell.runtime.memory import Array, address_of, allocate
from stepwell.runtime.program import Program

Blocks = Sequence[Array]
"""The arguments of an entry point, as arrays of bytes."""
_Launcher = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)


class Kernels(Protocol):
    def run(self, call: Call, blocks: Blocks) -> None: ...


def compile_kernels(module: ir.Module, pipeline: Pipeline, device: int = 0) -> Kernels:
    """The module is left as it is."""
    if Gpu.is_attached_to(module):
        return GpuKernels(build_cuda_program(module, pipeline), device)
    return CpuKernels(build_program(module, pipeline))


def calls_with_memory(
    module: ir.Module, weights: Mapping[str, Array], feeds: Mapping[str, Array]
) -> Iterator[tuple[Call, Blocks]]:
    """Those of @prepare, then those of @main. The caller runs each before it takes the next."""
    entries = func.entry_points(module)
    blob = _zeros(entries[-1].arguments[0].type.shape[0])
    for copied in entries[-1].argument_roles[0][func.COPIED]:
        blob[copied["offset"] :][: copied["size"]] = _bytes_of(weights[copied["name"]])
    for entry in entries:
        blocks = [blob, *(_zeros(value.type.shape[0]) for value in entry.arguments[1:])]
        for block, role in zip(blocks, entry.argument_roles, strict=True):
            if func.INPUT in role:
                block[:] = _bytes_of(feeds[role[func.INPUT]])
            elif func.WEIGHT in role:
                block[:] = _bytes_of(weights[role[func.WEIGHT]])
        for call in _executed(module, entry, blocks):
            yield call, blocks


def _executed(module: ir.Module, entry: Function, blocks: Blocks) -> Iterator[Call]:
    """Each call as often as it runs, with that time's offsets. Conditions are read in `blocks`."""

    def offset(view: ir.Value, counters: control.Counters) -> int:
        return control.value_at(control.read_view(view)[1], counters)

    def holds(op: ir.Operation, counters: control.Counters) -> bool:
        flag = control.flag_of(op)
        return bool(blocks[control.read_view(flag)[0].arg_number][offset(flag, counters)])

    calls = dict(zip(entry.calls, survey(module, entry.name), strict=True))
    for op, counters in control.executed_calls(entry.block, holds):
        pairs = zip(calls[op].operands, op.operands, strict=True)
        moved = (replace(operand, offset=offset(view, counters)) for operand, view in pairs)
        yield replace(calls[op], operands=tuple(moved))


class CpuKernels:
    def __init__(self, program: Program, threads: int = 1) -> None:
        self._code = LinkedCode([*program.objects, program.pool_object])
        sizes = filter(None, [program.manifest.scratch, program.manifest.prepare_scratch])
        self._workspace = _zeros(max(each.total(threads) - each.arena for each in sizes))
        self._pool = shared_pool(threads, program.pool_object, layout=program.pool_layout)

    def run(self, call: Call, blocks: Blocks) -> None:
        self.bound(call, [address_of(blocks[each.block]) + each.offset for each in call.operands])()

    def bound(self, call: Call, addresses: Sequence[int]) -> Callable[[], None]:
        """The kernel on operands at those addresses, with nothing left to look up."""
        launcher = _Launcher(self._code.address(call.kernel))
        buffers = (c_void_p * len(addresses))(*addresses)
        return functools.partial(launcher, buffers, address_of(self._workspace), self._pool)


class GpuKernels:
    """Copies a call's operands to the device and back, keeping their places in their blocks."""

    def __init__(self, program: CudaProgram, device: int) -> None:
        self.device = open_device(device)
        with self.device.current():
            self.launcher = Launcher(self.device, program)

    def run(self, call: Call, blocks: Blocks) -> None:
        stream = self.launcher.stream
        with self.device.current():
            mirrors = [Memory(self.device, block.size, "a kernel's operands") for block in blocks]
            spans = [
                (
                    blocks[each.block][each.offset :][: each.size],
                    mirrors[each.block].address + each.offset,
                )
                for each in call.operands
            ]
            for host, address in spans:
                upload(address, host, stream)
            launch = Launch(call.kernel, tuple((each.block, each.offset) for each in call.operands))
            self.launcher.launch([launch], [mirror.address for mirror in mirrors])
            for host, address in spans:
                download(host, address, stream)
            call_driver("cuStreamSynchronize", stream)


def _zeros(size: int) -> Array:
    block = allocate(size, "stepping through the kernels")
    block[:] = 0
    return block


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
