"""The sizes of one call of a program with open extents.

They are one more input, a table of int64: the words of `HEADER`, each symbol of the inputs, each
open dimension of the outputs, and the offset of each computed output. The program fills in the
last two, and checks the sizes before it calls a kernel.

Where the scratch is too small, it says how much it needs and gives `NEEDS_SCRATCH`.
A size that is computed from data may ask for more later, and the call then begins again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array

THREADS, SCRATCH_GIVEN, SCRATCH_NEEDED = HEADER = range(3)
NEEDS_SCRATCH = -1
LARGEST_SIZE = 1 << 40  # of a dimension
LARGEST_SCRATCH = 1 << 48  # bytes, which is past what any CPU can address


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

    def error_for(self, status: int) -> type[InputError]:
        if status in self.shortcuts:
            return UnusualCallError
        return UnmetAssumptionError if status in self.assumptions else InputError

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "OpenSizes":
        lists = (name for name, each in fields.items() if isinstance(each, list))
        return OpenSizes(**{**fields, **{name: tuple(fields[name]) for name in lists}})

    def table(
        self, inputs: Sequence[Any], arrays: Sequence[Array], outputs: Sequence[Any], threads: int
    ) -> Array:
        """With no scratch, so that a call gives the sizes and runs nothing."""
        values: dict[str, int] = {}
        for spec, array in zip(inputs, arrays, strict=True):
            for name, extent in zip(spec.shape, array.shape, strict=True):
                if isinstance(name, str) and values.setdefault(name, extent) != extent:
                    raise UnequalNamesakesError(
                        f"the dimension {name} must have one size. {described(inputs, arrays)} "
                        "To let them differ, compile with other names for them in shapes=."
                    )
        blanks = [0 for spec in outputs for extent in spec.shape if isinstance(extent, str)]
        blanks += [0] * len(self.computed_outputs)
        return np.array([threads, -1, 0, *map(values.get, self.symbols), *blanks], np.int64)

    def shapes(self, table: Array, outputs: Sequence[Any]) -> list[tuple[int, ...]]:
        found: Iterator[int] = iter(table[len(HEADER) + len(self.symbols) :].tolist())
        return [tuple(next(found) if isinstance(n, str) else n for n in o.shape) for o in outputs]


def described(specs: Sequence[Any], arrays: Sequence[Array]) -> str:
    """The inputs that have open dimensions, for a message."""

    def dimension(name: int | str, extent: int) -> str:
        return f"{name}={extent}" if isinstance(name, str) else str(extent)

    listed = ", and ".join(
        f"input {spec.name!r} has shape [{', '.join(map(dimension, spec.shape, array.shape))}]"
        for spec, array in zip(specs, arrays, strict=True)
        if spec.is_open
    )
    return f"In this call, {listed}." if listed else ""
