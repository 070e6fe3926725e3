"""Loads a program's kernels on a device, and launches them, directly or into a graph."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from stepwell.runtime.cuda.device import Device
from stepwell.runtime.cuda.driver import bindings, call, check, native_function, unchecked_call
from stepwell.runtime.cuda.program import CudaProgram, Kernel, Launch, TensorMap
from stepwell.runtime.cuda.streams import Stream
from stepwell.runtime.memory import Array, address_of, allocate

_TENSOR_MAP_BYTES = 128
_ENCODE = "cuTensorMapEncodeTiled"
_ENCODE_TYPES = (c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)


class Graph:
    """Launches with their addresses fixed, which one call replays."""

    def __init__(self, device: Device, handle: Any) -> None:
        self._handle = handle
        device.release_with(self, "cuGraphExecDestroy", handle)  # the driver lets a replay finish

    def replay(self, stream: Stream) -> None:
        call("cuGraphLaunch", self._handle, stream)


class Launcher:
    """The device's context must be current. `blocks` are weights, inputs, outputs and scratch."""

    def __init__(self, device: Device, program: CudaProgram) -> None:
        self._device, self._program = device, program
        self._modules: dict[str, Any] = {}
        self._functions = {name: self._load(name, each) for name, each in program.kernels.items()}
        flags = bindings().CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self.stream = int(call("cuStreamCreate", flags))
        """Private, so that neither a capture nor `prepare` meets the caller's work."""
        device.release_with(self, "cuStreamDestroy", self.stream)

    def launch(self, launches: Sequence[Launch], blocks: Sequence[int]) -> None:
        for number, launch in enumerate(launches):
            addresses = [blocks[block] + offset for block, offset in launch.buffers]
            self._launch(
                launch.kernel, addresses, overlap=number > 0 and self._program.overlap_launches
            )

    def capture(self, launches: Sequence[Launch], blocks: Sequence[int]) -> Graph:
        # Relaxed, since the garbage collector may free device memory at any moment.
        call(
            "cuStreamBeginCapture",
            self.stream,
            bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
        )
        try:
            self.launch(launches, blocks)
        finally:
            status, graph = unchecked_call("cuStreamEndCapture", self.stream)
        check("cuStreamEndCapture", status)
        try:
            return Graph(self._device, call("cuGraphInstantiate", graph, 0))
        finally:
            call("cuGraphDestroy", graph)

    def _load(self, name: str, kernel: Kernel) -> Any:
        if kernel.ptx not in self._modules:
            self._modules[kernel.ptx] = call("cuModuleLoadData", kernel.ptx.encode() + b"\0")
            self._device.release_with(self, "cuModuleUnload", self._modules[kernel.ptx])
        function = call("cuModuleGetFunction", self._modules[kernel.ptx], name.encode())
        limit = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
        return function

    def _launch(self, name: str, addresses: Sequence[int], overlap: bool) -> None:
        kernel = self._program.kernels[name]
        pointers = list(map(c_uint64, addresses))
        maps = [_encoded(each, addresses[each.buffer]) for each in kernel.tensor_maps]
        parameters = _c_array(c_void_p, [*map(ctypes.addressof, pointers), *map(address_of, maps)])
        settings = self._settings(kernel, overlap)
        call("cuLaunchKernelEx", settings, self._functions[name], ctypes.addressof(parameters), 0)

    def _settings(self, kernel: Kernel, overlap: bool) -> Any:
        cuda = bindings()
        settings = cuda.CUlaunchConfig()
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = kernel.blocks, 1, 1
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = kernel.threads, 1, 1
        settings.sharedMemBytes, settings.hStream = kernel.shared_bytes, cuda.CUstream(self.stream)
        if overlap:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = (
                cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            attribute.value.programmaticStreamSerializationAllowed = 1
            settings.attrs, settings.numAttrs = [attribute], 1
        return settings


def _encoded(description: TensorMap, buffer_address: int) -> Array:
    """Through ctypes, since some releases of the bindings do not align the result to 64 bytes."""
    cuda, encoded = bindings(), allocate(_TENSOR_MAP_BYTES, "a tensor map")
    kind = "UINT" if description.element_bytes == 1 else "FLOAT"  # a copy ignores the sign
    element = f"CU_TENSOR_MAP_DATA_TYPE_{kind}{8 * description.element_bytes}"
    status = native_function(_ENCODE, 12000, *_ENCODE_TYPES)(
        address_of(encoded),
        getattr(cuda.CUtensorMapDataType, element).value,
        len(description.sizes),
        buffer_address + description.byte_offset,
        _c_array(c_uint64, description.sizes),
        _c_array(c_uint64, description.byte_strides),
        _c_array(c_uint32, description.box),
        _c_array(c_uint32, description.steps),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B.value,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,  # which means zeros
    )
    check(_ENCODE, status)
    return encoded


def _c_array(element: Any, values: Sequence[int]) -> Any:
    return (element * len(values))(*values)
