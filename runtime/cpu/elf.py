"""Reads what a linker needs from a relocatable, little-endian ELF64 file."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

UNDEFINED = 0  # as a symbol's section

_IDENTITY, _MACHINE_AT, _X86_64 = b"\x7fELF\x02\x01", 18, b"\x3e\x00"
_TABLE = struct.Struct("<40xQ12xH")  # of the file header: where the sections are, and how many
_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<4xIQ8xQQIIQ8x", "<IBxHQ8x", "<QIIq"))
_SYMTAB, _RELA, _NOBITS, _UNWIND = 2, 4, 8, 0x70000001
_WRITE, _ALLOC = 1, 2


class Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int

    @property
    def is_loaded(self) -> bool:
        """Nothing unwinds through our code."""
        return bool(self.flags & _ALLOC) and self.kind != _UNWIND

    @property
    def is_writable(self) -> bool:
        return bool(self.flags & _WRITE)


class Symbol(NamedTuple):
    name: str
    is_global: bool
    section: int
    offset: int


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


def is_x86_64(content: bytes) -> bool:
    return content.startswith(_IDENTITY) and content.startswith(_X86_64, _MACHINE_AT)


class ObjectFile:
    def __init__(self, content: bytes) -> None:
        self._content = content
        start, count = _TABLE.unpack_from(content)
        headers = content[start : start + count * _SECTION.size]
        self.sections = [Section(*fields) for fields in _SECTION.iter_unpack(headers)]
        self.symbols = [s for t in self.sections if t.kind == _SYMTAB for s in self._symbols(t)]

    def content(self, section: Section) -> bytes:
        if section.kind == _NOBITS:
            return bytes(section.size)
        return self._content[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[Relocation]:
        """Those of the sections that are loaded."""
        for table in self.sections:
            if table.kind == _RELA and self.sections[table.info].is_loaded:
                for offset, kind, symbol, addend in self._entries(table, _RELOCATION):
                    yield Relocation(table.info, offset, kind, self.symbols[symbol], addend)

    def _symbols(self, table: Section) -> Iterator[Symbol]:
        names = self.content(self.sections[table.link])
        for start, info, section, offset in self._entries(table, _SYMBOL):
            name, binding = names[start : names.index(0, start)].decode(), info >> 4
            yield Symbol(name, binding != 0, section, offset)

    def _entries(self, table: Section, entry: struct.Struct) -> Iterator[tuple[Any, ...]]:
        return entry.iter_unpack(self.content(table))
