"""Links position-independent x86-64 objects in memory, by the rules of the System V ABI."""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterable
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p

from stepwell.runtime.cpu.elf import UNDEFINED, ObjectFile, Relocation
from stepwell.runtime.errors import CompilerError, UsageError
from stepwell.runtime.memory import round_up
from stepwell.runtime.process.lifetimes import release_with

_R_64, _R_PC32, _R_PLT32 = 1, 2, 4
_R_GOT_KINDS = (9, 41, 42)  # R_X86_64_GOTPCREL, and its two relaxable forms
# `jmp [rip + 2]`, padding, and an address. It serves as a symbol's PLT entry and its GOT entry.
_JUMP, _STUB = b"\xff\x25\x02\x00\x00\x00\xcc\xcc", struct.Struct("<8sQ")
_PAGES = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0

_process = ctypes.PyDLL(None, use_errno=True)
_process.mmap.restype = c_ssize_t
_process.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_ssize_t
_process.mprotect.argtypes = c_void_p, c_size_t, c_int
_process.munmap.argtypes = c_void_p, c_size_t


class X86Image:
    """Code, constants and stubs, then writable data on pages of its own.

    A symbol that no object defines is looked for in the process, which has libc and libm.
    """

    def __init__(self, objects: Iterable[bytes]) -> None:
        self._files = list(map(ObjectFile, objects))
        relocations = [(file, each) for file in self._files for each in file.relocations()]
        self._size, self._starts = 0, dict[tuple[ObjectFile, int], int]()
        self._place_sections(writable=False)
        indirect = dict.fromkeys(r.symbol.name for _, r in relocations if _needs_stub(r))
        self._stubs = {name: self._reserve(_STUB.size, _STUB.size) for name in indirect}
        code_size = self._reserve(0, mmap.PAGESIZE)
        self._place_sections(writable=True)

        self._base = _succeeded(_process.mmap(None, self._size, *_PAGES))
        # Python's own mmap would be freed at exit, when other threads may still run this code.
        release_with(self, _process.munmap, self._base, self._size)
        self._defined = {
            symbol.name: self._base + self._starts[file, symbol.section] + symbol.offset
            for file in self._files
            for symbol in file.symbols
            if symbol.is_global and symbol.section != UNDEFINED
        }
        ctypes.memmove(self._base, self._content(relocations), self._size)
        _succeeded(_process.mprotect(self._base, code_size, mmap.PROT_READ | mmap.PROT_EXEC))

    def address(self, symbol: str) -> int:
        if symbol in self._defined:
            return self._defined[symbol]
        try:
            return ctypes.cast(_process[symbol], c_void_p).value or 0
        except AttributeError:
            raise CompilerError(f"linking failed: {symbol} is not defined") from None

    def _reserve(self, size: int, alignment: int) -> int:
        start = round_up(self._size, max(1, alignment))
        self._size = start + size
        return start

    def _place_sections(self, writable: bool) -> None:
        for file in self._files:
            for number, section in enumerate(file.sections):
                if section.is_loaded and section.is_writable == writable:
                    self._starts[file, number] = self._reserve(section.size, section.alignment)

    def _content(self, relocations: Iterable[tuple[ObjectFile, Relocation]]) -> bytes:
        image = bytearray(self._size)
        for (file, number), start in self._starts.items():
            content = file.content(file.sections[number])
            image[start : start + len(content)] = content
        for name, start in self._stubs.items():
            _STUB.pack_into(image, start, _JUMP, self.address(name))
        for file, relocation in relocations:
            place = self._starts[file, relocation.section] + relocation.offset
            target = self._target(file, relocation) + relocation.addend
            if relocation.kind == _R_64:
                struct.pack_into("<Q", image, place, target)
            else:
                struct.pack_into("<i", image, place, target - self._base - place)
        return bytes(image)

    def _target(self, file: ObjectFile, relocation: Relocation) -> int:
        kind, symbol = relocation.kind, relocation.symbol
        if _needs_stub(relocation):
            return self._base + self._stubs[symbol.name] + (0 if kind == _R_PLT32 else len(_JUMP))
        if kind not in (_R_64, _R_PC32, _R_PLT32):
            raise CompilerError(f"linking failed: relocations of type {kind} are not supported")
        if symbol.section == UNDEFINED:
            return self.address(symbol.name)
        return self._base + self._starts[file, symbol.section] + symbol.offset


def _succeeded(result: int) -> int:
    if result == -1:
        raise UsageError(f"could not get memory for code: {os.strerror(ctypes.get_errno())}.")
    return result


def _needs_stub(relocation: Relocation) -> bool:
    """What another object calls may be a library's, and further off than 32 bits reach."""
    is_far_call = relocation.kind == _R_PLT32 and relocation.symbol.section == UNDEFINED
    return is_far_call or relocation.kind in _R_GOT_KINDS
