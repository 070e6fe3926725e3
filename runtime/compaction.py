"""Weights that a program takes in fewer bytes than its ONNX model gives them, with no loss."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stepwell.runtime.deferred import Deferred, Stored, blocks, loaded
from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array

HALVES = np.dtype(np.uint16)
"""The bits of a bfloat16, which are the upper half of a float32's. NumPy needs no help for it."""

_AT_ONCE = 1 << 16  # elements, which stay in the CPU's cache


class Tie(NamedTuple):
    source: str
    is_transposed: bool


@dataclass(frozen=True)
class Compaction:
    narrowed: frozenset[str] = frozenset()
    """The float32 weights that the program takes as `HALVES`."""
    ties: Mapping[str, Tie] = field(default_factory=dict)
    """The weights that it does not take, since each repeats another."""

    def __bool__(self) -> bool:
        return bool(self.narrowed or self.ties)

    def fields(self) -> dict[str, Any]:
        return {"narrowed": sorted(self.narrowed), "ties": dict(self.ties)}

    @staticmethod
    def from_fields(fields: Mapping[str, Any] | None) -> Compaction:
        if fields is None:
            return Compaction()
        ties = {name: Tie(*each) for name, each in fields["ties"].items()}
        return Compaction(frozenset(fields["narrowed"]), ties)

    def applied(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """New weights as the program takes them. Any that are so already stay as they are."""
        stored = {n: self._stored(n, n, a) for n, a in arrays.items() if n not in self.ties}
        for name, (source, is_transposed) in self.ties.items():
            if name in arrays and source in stored:
                own = self._stored(name, source, arrays[name])
                if not is_repeat(own, stored[source], is_transposed):
                    relation = "the transpose of" if is_transposed else "equal to"
                    _refuse(f"weight {name!r} is not {relation} {source!r}", "two that were")
        return stored

    def _stored(self, name: str, source: str, array: Array) -> Array:
        if source not in self.narrowed or array.dtype != np.float32:
            return array
        if not fits_bfloat16(array):
            _refuse(f"weight {name!r} has values that bfloat16 cannot hold", "one that fitted")
        return loaded(narrowed(array))


def fits_bfloat16(singles: Stored) -> bool:
    words = (block.view(np.uint32) for _, block in blocks(singles, 0, singles.size))
    return not any(np.bitwise_or.reduce(each) & 0xFFFF for each in words)


def narrowed(singles: Stored) -> Deferred:
    def read(start: int, stop: int) -> Array:
        halves = np.empty(stop - start, HALVES)
        for at, block in blocks(singles, start, stop):
            np.right_shift(block.view(np.uint32), 16, halves[at:][: block.size], casting="unsafe")
        return halves

    return Deferred(HALVES, singles.shape, read)


def is_repeat(array: Array, source: Array, is_transposed: bool) -> bool:
    """Bit for bit, so that a NaN equals itself and the two zeros differ."""
    source = source.T if is_transposed else source
    if (array.dtype, array.shape) != (source.dtype, source.shape):
        return False
    first, second = (each.view(f"u{each.itemsize}") for each in (array, source))
    if first.shape[-1] > len(first):
        first, second = first.T, second.T
    step = max(1, _AT_ONCE * len(first) // first.size)
    parts = (slice(start, start + step) for start in range(0, len(first), step))
    return all(np.array_equal(first[part], second[part]) for part in parts)


def _refuse(problem: str, original: str) -> NoReturn:
    raise InputError(
        f"{problem}, and the code was compiled for {original}. Compile the model again: with "
        "refittable=True or --refittable, its code takes any weights."
    )
