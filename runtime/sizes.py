"""The sizes of one call of a program with open extents.

They are one more input, a table of int64: the words of `HEADER`, each symbol of the inputs, each
open dimension of the outputs, and the offset of each computed output. The program fills in the
last two, and checks the sizes before it calls a kernel.

Where the scratch is too small, it says how much it needs and gives `NEEDS_SCRATCH`.
A size that is computed from data may ask for more later, and the call then begins again.

The outputs that extend inputs get `ADDED_ROWS` more, which the program also fills in. Their memory
has `SPARE_ROWS` behind each line, and holds the old rows already unless the call `COPIES_PASTS`.
An ordinary call gives 0 and 1. With rows to spare, even a computed one goes to the caller's memory.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array

THREADS, SCRATCH_GIVEN, SCRATCH_NEEDED, SPARE_ROWS, COPIES_PASTS, ADDED_ROWS = HEADER = range(6)
NEEDS_SCRATCH = -1
LARGEST_SIZE = 1 << 40  # of a dimension
LARGEST_SCRATCH = 1 << 48  # bytes, which is past what any CPU can address
_MOST_DESCRIBED = 8


class UnmetAssumptionError(InputError):
    """The program cannot take a call's sizes, though another program for the model may."""


class UnequalNamesakesError(UnmetAssumptionError):
    """Two dimensions have one name, but not one size."""


class UnusualCallError(UnmetAssumptionError):
    """The program takes a shortcut that the call's data rule out."""


@dataclass(frozen=True)
class OpenSizes:
    """An open dimension of an input is the name of its symbol, and of an output its formula."""

    symbols: tuple[str, ...]
    typical: tuple[int, ...]
    """The size of each that the program is fastest at."""
    computes_sizes: bool
    """Whether any size depends on data."""
    computed_outputs: tuple[str, ...]
    """Those whose sizes depend on data. The program leaves them in the scratch, and says where."""
    assumptions: tuple[int, ...]
    """The statuses after which the model may still be valid."""
    shortcuts: tuple[int, ...] = ()
    """Those of them that the model's general program never gives."""
    appends: tuple[tuple[int, int, int], ...] = ()
    """Each output that is an input with more rows: the numbers of the input, output and axis."""

    def error_for(self, status: int) -> type[InputError]:
        if status in self.shortcuts:
            return UnusualCallError
        return UnmetAssumptionError if status in self.assumptions else InputError

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "OpenSizes":
        return OpenSizes(**{name: _with_tuples(each) for name, each in fields.items()})


def _with_tuples(field: Any) -> Any:
    return tuple(map(_with_tuples, field)) if isinstance(field, list) else field


class SizeTable:
    """Writes and reads one program's tables. Equal inputs or outputs cost no more than one."""

    def __init__(
        self, sizes: OpenSizes, inputs: Sequence[Any], outputs: Sequence[Any], threads: int
    ) -> None:
        self._symbols, self._inputs = sizes.symbols, inputs
        self._header = [threads, -1, 0, 0, 1, 0]
        self._declared = [spec.shape for spec in inputs]
        words = itertools.count(first := len(HEADER) + len(sizes.symbols))
        places = [[next(words) if isinstance(n, str) else None for n in o.shape] for o in outputs]
        self._blanks = [0] * (next(words) - first + len(sizes.computed_outputs))
        self._outputs = [spec.shape for spec in outputs]
        self._places = dict(zip(self._outputs, places, strict=True))

    def new(self, arrays: Sequence[Array], shapes: Sequence[tuple[int, ...]]) -> Array:
        """With no scratch, so that a call gives the sizes and runs nothing."""
        values: dict[str, int] = {}
        for declared, shape in dict.fromkeys(zip(self._declared, shapes, strict=True)):
            for name, extent in zip(declared, shape, strict=True):
                if isinstance(name, str) and values.setdefault(name, extent) != extent:
                    raise UnequalNamesakesError(
                        f"the dimension {name} must have one size. "
                        f"{described(self._inputs, arrays)} "
                        "To let them differ, compile with other names for them in shapes=."
                    )
        return np.array([*self._header, *map(values.get, self._symbols), *self._blanks], np.int64)

    def shapes(self, table: Array) -> list[tuple[int, ...]]:
        """Of the outputs."""
        words = table.tolist()
        found = {
            shape: tuple([n if at is None else words[at] for n, at in zip(shape, own, strict=True)])
            for shape, own in self._places.items()
        }
        return list(map(found.__getitem__, self._outputs))


def described(specs: Sequence[Any], arrays: Sequence[Array]) -> str:
    """The inputs that have open dimensions, for a message."""

    def dimension(name: int | str, extent: int) -> str:
        return f"{name}={extent}" if isinstance(name, str) else str(extent)

    pairs = [(spec, array) for spec, array in zip(specs, arrays, strict=True) if spec.is_open]
    if len(pairs) > _MOST_DESCRIBED:  # one of a cache's inputs stands for all that are like it
        pairs = list({(s.shape, a.shape): (s, a) for s, a in pairs}.values())
    listed = ", and ".join(
        f"input {spec.name!r} has shape [{', '.join(map(dimension, spec.shape, array.shape))}]"
        for spec, array in pairs
    )
    return f"In this call, {listed}." if listed else ""
