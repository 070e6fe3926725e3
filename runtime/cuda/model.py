"""A model compiled for a GPU. It needs no GPU until it first runs."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from stepwell.runtime.bundles.bundle import Bundle
from stepwell.runtime.bundles.weights_file import read_raw_weights
from stepwell.runtime.cuda.bundle import read_cuda_program, write_cuda_bundle
from stepwell.runtime.cuda.device import Device, Memory, open_device, require_ordinal
from stepwell.runtime.cuda.dlpack import Borrowed, DeviceArray, borrow
from stepwell.runtime.cuda.driver import call
from stepwell.runtime.cuda.program import BUFFER_ALIGNMENT, CudaProgram
from stepwell.runtime.cuda.resident import Resident, download, upload
from stepwell.runtime.cuda.streams import Event, Stream, stream_handle
from stepwell.runtime.errors import InputError
from stepwell.runtime.feeds import check_names, input_array, is_on_a_device, output_arrays
from stepwell.runtime.memory import Array, allocate_array
from stepwell.runtime.model import Model
from stepwell.runtime.process.entries import enters_compiler
from stepwell.runtime.process.forks import forks_deferred
from stepwell.runtime.process.stacks import with_ample_stack
from stepwell.runtime.program import RANDOM_KEY, TensorSpec, Weights

Operand = Array | Borrowed


class CudaModel(Model):
    """Runs share one arena, so they take turns, whichever threads and streams they come from."""

    def __init__(self, program: CudaProgram, weights: Weights, device: int = 0) -> None:
        super().__init__(program.manifest)
        self.program, self._weights, self._ordinal = program, weights, require_ordinal(device)
        self._lock = threading.RLock()
        self._is_running = False
        self._resident: Resident | None = None
        self._in_flight: deque[tuple[Event, list[Operand]]] = deque()
        self._bound: Mapping[str, Memory] = {}

    @classmethod
    def load(
        cls, bundle: Bundle, weights: Mapping[str, Any], device: int = 0, threads: int | None = None
    ) -> Self:
        return cls(read_cuda_program(bundle), read_raw_weights(bundle, weights), device)

    @property
    def processor(self) -> str:
        return str(open_device(self._ordinal).name)

    @property
    def precision(self) -> str:
        return self.program.precision

    @enters_compiler
    @forks_deferred()
    def save(
        self, folder: str | os.PathLike[str], weights: bool = True, name: str | None = None
    ) -> None:
        write_cuda_bundle(
            Path(folder),
            self.program,
            self._weights,
            weights,
            self.origin.named(name),
            self._saved_seed,
        )

    def bind(self, inputs: Mapping[str, Memory]) -> None:
        """Read these inputs from the device in every run, and no longer take feeds for them."""
        fed = tuple(spec for spec in self.program.manifest.inputs if spec.name not in inputs)
        self._bound, self._manifest = inputs, replace(self._manifest, inputs=fed)

    def run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """Arrays may be NumPy's, or on the device. New outputs are on the device if any feed is.

        The work goes on `stream`. With device arrays alone, the call does not wait for it.
        """
        specs, feeds = self._manifest.inputs, self._with_key(feeds)
        check_names("input", specs, feeds)
        device, handle = open_device(self._ordinal), stream_handle(stream)
        with device.current(), self._turn() as runner:
            inputs = [_input(spec, feeds[spec.name], device, handle) for spec in specs]
            if out is None:
                on_device = any(isinstance(each, Borrowed) for each in inputs)
                out = {spec.name: _new_output(spec, device, on_device) for spec in self.outputs}
            status = runner._execute(
                device, inputs, _outputs(self.outputs, out, device, handle), handle
            )
            for array in out.values():
                if isinstance(array, DeviceArray):
                    array.written.record(handle)
        if status:
            raise InputError(self._manifest.faults[status - 1])
        return {spec.name: out[spec.name] for spec in self.outputs}

    def time_launches(self, feeds: Mapping[str, Array]) -> list[float]:
        """The seconds of each kernel of a run on NumPy arrays."""
        self.run(feeds)
        with open_device(self._ordinal).current(), self._turn():
            assert self._resident is not None
            return self._resident.time_launches()

    @contextlib.contextmanager
    def _turn(self) -> Iterator["CudaModel"]:
        """A finalizer may call in the midst of its thread's run, and gets an arena of its own."""
        with self._lock:
            if self._is_running:
                twin = CudaModel(self.program, self._weights, self._ordinal)
                twin.bind(self._bound)
                yield twin
                for done, _ in twin._in_flight:  # before its memory is freed
                    done.wait()
                return
            try:
                self._is_running = True
                yield self
            finally:
                self._is_running = False

    @with_ample_stack
    def _new_resident(self, device: Device) -> Resident:
        """The driver compiles the PTX."""
        with device.current():
            return Resident(device, self.program, self._weights)

    def _execute(
        self, device: Device, inputs: list[Operand], outputs: list[Operand], stream: Stream
    ) -> int:
        self._resident = resident = self._resident or self._new_resident(device)
        while self._in_flight and self._in_flight[0][0].is_reached:
            self._in_flight.popleft()
        if self._in_flight:
            self._in_flight[-1][0].make_wait(stream)
        done = Event(device)
        try:
            self._enqueue(resident, inputs, outputs, stream)
        finally:  # borrowed arrays must outlive whatever was enqueued
            done.record(stream)
            self._in_flight.append((done, [o for o in inputs + outputs if isinstance(o, Borrowed)]))
        fed = [
            o for spec, o in zip(self._manifest.inputs, inputs, strict=True) if spec != RANDOM_KEY
        ]
        if not all(isinstance(each, Borrowed) for each in fed + outputs):
            done.wait()
            self._in_flight.clear()
        return resident.status(stream)

    def _enqueue(
        self, resident: Resident, inputs: list[Operand], outputs: list[Operand], stream: Stream
    ) -> None:
        sources = [
            _in_place(operand, outputs) or resident.staging("input", spec)
            for spec, operand in zip(self._manifest.inputs, inputs, strict=True)
        ]
        results = [
            _in_place(operand, ()) or resident.staging("output", spec)
            for spec, operand in zip(self.outputs, outputs, strict=True)
        ]
        for address, operand in zip(sources, inputs, strict=True):
            if isinstance(operand, Borrowed):
                _copy(address, operand.address, operand.size, stream)
            else:
                upload(address, operand, stream)
        fed, bound = iter(sources), self._bound
        sources = [
            bound[spec.name].address if spec.name in bound else next(fed)
            for spec in self.program.manifest.inputs
        ]
        resident.replay(sources + results, stream)
        for address, operand in zip(results, outputs, strict=True):
            if isinstance(operand, Borrowed):
                _copy(operand.address, address, operand.size, stream)
            else:
                download(operand, address, stream)


def _input(spec: TensorSpec, feed: Any, device: Device, stream: Stream) -> Operand:
    if is_on_a_device(feed):
        return borrow(feed, spec, f"input {spec.name!r}", device, stream)
    return input_array(spec, feed)


def _new_output(spec: TensorSpec, device: Device, on_device: bool) -> Any:
    if on_device:
        return DeviceArray(device, spec)
    return allocate_array(spec.shape, spec.dtype, f"output {spec.name!r}")


def _outputs(
    specs: Sequence[TensorSpec], out: Mapping[str, Any], device: Device, stream: Stream
) -> list[Operand]:
    check_names("output", specs, out)
    borrowed: dict[str, Borrowed] = {}
    for spec in (spec for spec in specs if is_on_a_device(out[spec.name])):
        array = borrow(out[spec.name], spec, f"out[{spec.name!r}]", device, stream)
        if any(map(array.overlaps, borrowed.values())):
            raise InputError(
                f"out[{spec.name!r}] overlaps another output. Give each its own array."
            )
        borrowed[spec.name] = array
    on_host = [spec for spec in specs if spec.name not in borrowed]
    output_arrays(on_host, {spec.name: out[spec.name] for spec in on_host})
    return [borrowed.get(spec.name) or out[spec.name] for spec in specs]


def _in_place(operand: Operand, written: Sequence[Operand]) -> int | None:
    """The operand's address, if kernels can use it where it is."""
    if not isinstance(operand, Borrowed) or operand.address % BUFFER_ALIGNMENT:
        return None
    overwritten = any(isinstance(each, Borrowed) and each.overlaps(operand) for each in written)
    return None if overwritten else operand.address


def _copy(destination: int, source: int, size: int, stream: Stream) -> None:
    if size and destination != source:
        call("cuMemcpyDtoDAsync", destination, source, size, stream)
