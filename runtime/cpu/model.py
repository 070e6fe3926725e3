"""A compiled model, linked into this process and ready to run."""

import array
import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_int32, c_void_p
from typing import Any

import numpy as np

from stepwell.runtime.cpu.linker import LinkedCode
from stepwell.runtime.cpu.pool import shared_pool
from stepwell.runtime.errors import InputError
from stepwell.runtime.feeds import apart_from, input_arrays, output_arrays
from stepwell.runtime.memory import Array, address_of, allocate, allocate_array
from stepwell.runtime.model import Model
from stepwell.runtime.program import PREPARE_SYMBOL, RUN_SYMBOL, Program

_EntryPoint = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p)


class CpuModel(Model):
    def __init__(self, program: Program, weights: Mapping[str, Array], threads: int) -> None:
        super().__init__(program.manifest, threads)
        self._pool_object = program.pool_object
        self._code = LinkedCode([*program.objects, program.pool_object])
        self._run = _EntryPoint(self._code.address(RUN_SYMBOL))
        self._weights = allocate(self._manifest.weights_size, "the weights")
        self._weights_address = address_of(self._weights)
        self._idle_scratch: list[Array] = []
        self._prepare(weights)

    def run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        inputs = input_arrays(self.inputs, feeds)
        if out is None:
            outputs = [allocate_array(o.shape, o.dtype, f"output {o.name!r}") for o in self.outputs]
        else:
            outputs = output_arrays(self.outputs, out)
            inputs = [apart_from(outputs, each) for each in inputs]
        scratch = self._take_scratch()
        status = self._call(self._run, inputs, outputs, scratch)
        self._idle_scratch.append(scratch)
        if status:
            raise InputError(self._manifest.faults[status - 1])
        return {spec.name: each for spec, each in zip(self.outputs, outputs, strict=True)}

    def _prepare(self, weights: Mapping[str, Array]) -> None:
        manifest = self._manifest
        for name, offset in manifest.copied_weights.items():
            content = np.ascontiguousarray(weights[name]).reshape(-1).view(np.uint8)
            self._weights[offset : offset + content.size] = content
        if manifest.prepare_scratch is not None:
            raw = [np.require(weights[name], None, ["C", "A"]) for name in manifest.prepare_inputs]
            scratch = allocate(manifest.prepare_scratch.total(self._threads), "preparing weights")
            self._call(_EntryPoint(self._code.address(PREPARE_SYMBOL)), raw, [], scratch)

    def _take_scratch(self) -> Array:
        try:
            return self._idle_scratch.pop()
        except IndexError:
            return allocate(self._manifest.scratch.total(self._threads), "intermediate results")

    def _call(
        self, entry: Any, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array
    ) -> int:
        pool = shared_pool(self._threads, self._pool_object)
        table = array.array(
            "Q", map(address_of, (*inputs, *outputs))
        )  # quicker to make than a ctypes array
        first = table.buffer_info()[0]
        tables = first, first + table.itemsize * len(inputs)
        return int(entry(self._weights_address, *tables, address_of(scratch), pool))
