"""Makes compiled CPU code fail where it touches memory that is not its own, or trusts stale memory.

Each call of an entry point works on copies of its buffers, which lie between pages that cannot be
touched. What the call may only read is read-only, and what it must write starts as NaN. So a stray
access is a SIGSEGV, and a stale read is a NaN in the result.
"""

import contextlib
import ctypes
import math
import mmap
from unittest import mock

import numpy as np

from stepwell.runtime.cpu.executable import Executable
from stepwell.runtime.cpu.open_call import OpenCaller
from stepwell.runtime.memory import ALIGNMENT, address_of, allocate, round_up
from stepwell.runtime.sizes import (
    ADDED_ROWS,
    COPIES_PASTS,
    HEADER,
    SCRATCH_GIVEN,
    SPARE_ROWS,
    SizeTable,
)

GUARDS = ("trailing", "leading")
_GUARD_BYTES = 1 << 20  # a stray access is often a whole row or channel away
_POISON = 0x7FFB  # repeated, a NaN in every float of 16 bits or more, and a large integer
_NO_ACCESS = 0

_unchecked_call, _unchecked_open_call = Executable._call, Executable.run_open
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@contextlib.contextmanager
def checked_mode(guard="trailing", fences=None):
    """Checks every run on the CPU, and the preparing of weights when a model is compiled or loaded.

    A buffer can be flush against one guard only, and `guard` says which. Between it and the other
    is NaN, to which a write raises an AssertionError. `fences` puts guards inside the arena too.
    """
    assert guard in GUARDS
    with (
        mock.patch.object(Executable, "_call", lambda *call: _checked_call(guard, fences, *call)),
        mock.patch.object(Executable, "run_open", _checked_open_call),
        mock.patch.object(OpenCaller, "_new_scratch", lambda _, needed: allocate(needed, "")),
        # A cached model's weights are prepared already. The kit for GPUs cannot import this module.
        mock.patch("stepwell.pipelines.cache.models.ModelEntry.of", lambda *_: None),
    ):
        yield


class _Guarded:
    """`size` bytes of NaN between two guards."""

    def __init__(self, role, size, guard, alignment=1):
        span = round_up(size, mmap.PAGESIZE)
        mapped = mmap.mmap(-1, span + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        whole = np.frombuffer(mapped, np.uint8)
        self._role, self._pages = role, whole[_GUARD_BYTES:-_GUARD_BYTES]
        self._pages.view(np.uint16).fill(_POISON)
        for pages in whole[:_GUARD_BYTES], whole[-_GUARD_BYTES:]:
            _protect(pages, _NO_ACCESS)
        start = 0 if guard == "leading" else span - round_up(size, alignment)
        self.bytes = np.ndarray(size, np.uint8, mapped, _GUARD_BYTES + start)
        self._slack = self._pages[:start], self._pages[start + size :]
        self._untouched = self._slack_bytes()

    def fill(self, array):
        self.bytes[:] = _bytes_of(array)
        return self

    def read_only(self):
        _protect(self._pages, mmap.PROT_READ)
        return self

    @contextlib.contextmanager
    def fenced(self, spans):
        for span in spans:
            _protect(self.bytes[span], _NO_ACCESS)
        yield
        _protect(self._pages, mmap.PROT_READ | mmap.PROT_WRITE)

    def require_no_stray_write(self):
        assert self._slack_bytes() == self._untouched, f"a kernel wrote outside {self._role}"

    def _slack_bytes(self):
        return b"".join(map(bytes, self._slack))


def _checked_open_call(executable, weights, addresses):
    """Finds how large each buffer may be from the table of sizes alone."""
    manifest, count = executable._program.manifest, len(executable._program.manifest.inputs)
    sizes, reader = manifest.sizes, SizeTable(manifest.sizes, manifest.outputs, 1)
    table = _memory_at(addresses[count], reader._blank.itemsize * len(reader._blank)).view(np.int64)
    if table[SCRATCH_GIVEN] < 0:  # it asks for sizes, and every other address is null
        return _unchecked_open_call(executable, weights, addresses)
    values = dict(zip(sizes.symbols, table[len(HEADER) :].tolist(), strict=False))
    inputs = [[values.get(n, n) for n in spec.shape] for spec in manifest.inputs]
    outputs = [
        [0] if spec.name in sizes.computed_outputs else reader.shape(table, number)
        for number, spec in enumerate(manifest.outputs)
    ]
    for past, present, axis in sizes.appends if table[SPARE_ROWS] else ():
        outputs[present] = list(inputs[past])
        outputs[present][axis] += table[ADDED_ROWS] + table[SPARE_ROWS]
        inputs[past] = inputs[past] if table[COPIES_PASTS] else [0]
    listed = zip((*manifest.inputs, *manifest.outputs), (*inputs, *outputs), strict=True)
    own = (*addresses[:count], *addresses[count + 1 : -1])
    arrays = [
        _memory_at(address, math.prod(map(int, shape)) * spec.dtype.itemsize)
        for address, (spec, shape) in zip(own, listed, strict=True)
    ]
    fixed = manifest.scratch.total(executable._threads)
    scratch = _memory_at(addresses[-1], int(table[SCRATCH_GIVEN]) + fixed)
    return executable.run(weights, [*arrays[:count], table], arrays[count:], scratch)


def _memory_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _checked_call(guard, fences, executable, entry, weights, inputs, outputs, scratch):
    size, prepares = executable._program.manifest.weights_size, entry is not executable._run
    blob = _memory_at(weights, size)
    own_blob = _Guarded("the weights", size, guard, ALIGNMENT).fill(blob)
    if not prepares:
        own_blob.read_only()
    own_inputs = [_Guarded("an input", a.nbytes, guard).fill(a).read_only() for a in inputs]
    has_sizes = executable._program.manifest.sizes and not prepares
    if has_sizes:  # the last input, which the program fills in
        own_inputs[-1] = _Guarded("the sizes", inputs[-1].nbytes, guard).fill(inputs[-1])
    own_outputs = [_Guarded(f"output {n}", a.nbytes, guard) for n, a in enumerate(outputs)]
    if has_sizes and not inputs[-1][COPIES_PASTS]:  # the caches hold their pasts already
        for _, present, _ in executable._program.manifest.sizes.appends:
            own_outputs[present].fill(outputs[present])
    is_fenced = fences and has_sizes and scratch.size
    alignment = mmap.PAGESIZE if is_fenced else ALIGNMENT
    own_scratch = _Guarded("the scratch", scratch.nbytes, guard, alignment)
    spans = fences.spans(executable._program.manifest.sizes, inputs[-1]) if is_fenced else ()
    tables = ([each.bytes for each in listed] for listed in (own_inputs, own_outputs))
    with own_scratch.fenced(spans):
        status = _unchecked_call(
            executable, entry, address_of(own_blob.bytes), *tables, own_scratch.bytes
        )
    for each in own_blob, *own_outputs, own_scratch:
        each.require_no_stray_write()
    for array, own in zip(outputs, own_outputs, strict=True):
        _bytes_of(array)[:] = own.bytes
    if has_sizes:
        _bytes_of(inputs[-1])[:], scratch[:] = own_inputs[-1].bytes, own_scratch.bytes
    if prepares:
        blob[:] = own_blob.bytes
    return status


def _bytes_of(array):
    return array.reshape(-1).view(np.uint8)


def _protect(pages, access):
    if pages.size and _libc.mprotect(address_of(pages), pages.size, access):
        raise OSError(ctypes.get_errno(), "mprotect failed")
