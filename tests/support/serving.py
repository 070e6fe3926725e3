"""Small models for the tests of life in a server, and gauges of the process that runs them."""

import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.models import graph

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def layer(rows=256):
    """Quick to compile, and with 256 rows large enough for threads. `rows` may be a name."""
    case = graph("float[1,64] x, float[64,64] w_", "y = MatMul (x, w_)")
    first = case.model.graph.input[0].type.tensor_type.shape.dim[0]
    setattr(first, "dim_param" if isinstance(rows, str) else "dim_value", rows)
    return case.model


def feeds(rows=256, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((rows, 64), "f4")}


def check_layer(model, rows=256, seed=0):
    given = feeds(rows, seed)
    expected = np.einsum("ij,jk", given["x"], _WEIGHTS)  # BLAS hangs after a fork among threads
    np.testing.assert_allclose(model.run(given)["y"], expected, atol=1e-3)


def thread_ids():
    gc.collect()
    return set(os.listdir("/proc/self/task"))


def thread_status(thread):
    lines = Path(f"/proc/self/task/{thread}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


class _HeapInfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def gauges():
    """What a leak would raise. The heap is what malloc has handed out, which RSS blurs."""
    threads, libc = len(thread_ids()), ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    libc.mallinfo2.restype = _HeapInfo
    heap = libc.mallinfo2()
    return {
        "heap": heap.field4 + heap.field7,  # hblkhd and uordblks
        "objects": sys.getallocatedblocks(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": threads,
    }


def growth(step, count):
    """Of each gauge, over `count` calls of `step`."""
    before = gauges()
    for _ in range(count):
        step()
    return {name: value - before[name] for name, value in gauges().items()}


def run_script(text, *arguments):
    """In a new interpreter, which must end well and with no complaint. Gives what it printed."""
    command = [sys.executable, "-c", text, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


_WEIGHTS = onnx.numpy_helper.to_array(layer().graph.initializer[0])
