"""A GPU, and memory on it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from stepwell.runtime.cuda.driver import bindings, call
from stepwell.runtime.errors import DeviceError, UsageError
from stepwell.runtime.process.lifetimes import release_with
from stepwell.runtime.process.stacks import with_ample_stack

_OLDEST_DRIVER = 12030  # the first that captures overlapping launches in a graph


class Device:
    """It uses the primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, ordinal: int) -> None:
        call("cuInit", 0)
        if (version := call("cuDriverGetVersion")) < _OLDEST_DRIVER:
            raise DeviceError(
                f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}, but Stepwell "
                "needs 12.3 or later. Update it."
            )
        if ordinal >= (count := call("cuDeviceGetCount")):
            raise DeviceError(
                f"there is no CUDA device {ordinal}: this process sees {count}. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )
        self.ordinal, self._handle = ordinal, call("cuDeviceGet", ordinal)
        self._process = os.getpid()
        self.name = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def _attribute(self, name: str) -> int:
        attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))

    @functools.cached_property
    def _context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self._handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """The calling thread's own context is put back afterwards."""
        if self._process != os.getpid():
            raise DeviceError(
                "this process was forked after its parent had used the GPU, which CUDA does not "
                "allow. Fork before compiling or loading a model for it, or spawn processes."
            )
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def release_with(self, owner: object, function: str, handle: Any) -> None:
        """Call a driver function on `handle` once `owner` is gone."""
        release_with(owner, self._release, function, handle)

    def _release(self, function: str, handle: Any) -> None:
        # After a fault the context is lost with all that it held, and nobody is left to tell.
        with contextlib.suppress(DeviceError), self.current():
            call(function, handle)


@functools.cache
@with_ample_stack
def open_device(ordinal: int) -> Device:
    return Device(require_ordinal(ordinal))


def require_ordinal(ordinal: int) -> int:
    if not isinstance(ordinal, int) or ordinal < 0:
        raise UsageError(f"device must be a GPU's number, from 0 up, not {ordinal!r}.")
    return ordinal


class Memory:
    """Uninitialised bytes, aligned to 256, on a device whose context must be current."""

    def __init__(self, device: Device, size: int, purpose: str) -> None:
        try:
            self.address = int(call("cuMemAlloc", max(1, size)))
        except DeviceError as error:
            raise DeviceError(
                f"cannot allocate {size / 2**20:.1f} MiB on {device.name} for {purpose}: {error}"
            ) from None
        device.release_with(self, "cuMemFree", self.address)
