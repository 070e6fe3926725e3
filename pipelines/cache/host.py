"""What a compiled model depends on in this machine and process, found without loading LLVM."""

import functools
import itertools
import platform
import struct
import sys
from pathlib import Path

import numpy as np

from stepwell.runtime.process.entries import import_native

# The lines of /proc/cpuinfo that say which CPU this is, on x86-64 and on aarch64.
_IDENTITY = (
    "vendor_id", "cpu family", "model", "stepping", "flags",
    "CPU implementer", "CPU variant", "CPU part", "Features",
)  # fmt: skip
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def host_facts() -> tuple[object, ...] | None:
    """None where a key could not describe them."""
    if not _processor() or _has_users_converters():
        return None
    return _processor(), _float_modes(), sys.version, platform.libc_ver()


@functools.cache
def _processor() -> tuple[object, ...]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            named = [line for line in itertools.takewhile(str.strip, lines) if _identifies(line)]
        caches = [path.read_text() for path in sorted(_CACHES.glob("index[0-2]/size"))]
    except OSError:
        return ()
    # NumPy asks the CPU itself, which under an emulator has less than Linux lists.
    extensions = np.show_config("dicts")["SIMD Extensions"]
    return (platform.machine(), named, caches, extensions) if named else ()


def _identifies(line: str) -> bool:
    return line.partition(":")[0].strip() in _IDENTITY


def _float_modes() -> bytes:
    """How this thread rounds and flushes to zero, as it will in preparing weights."""
    least, step = sys.float_info.min, sys.float_info.epsilon * 0.75
    return struct.pack("4d", least / 2, least / 2 + least, 1 + step, -1 - step)


def _has_users_converters() -> bool:
    if "stepwell.dialects.onnx.conversion.node" not in sys.modules:  # which registers them
        return False
    return bool(import_native("stepwell.dialects.onnx.operators").has_users_converters())
