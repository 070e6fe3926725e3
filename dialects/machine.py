"""The description of a CPU, from which every default tile and block follows."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from stepwell.dialects.builtin import DType, get_attribute, set_attribute
from stepwell.runtime.errors import UsageError

CACHE_LINE = 64


def odd_lines(elements: int, dtype: DType) -> int:
    """Rounded up to an odd number of cache lines. Rows so far apart spread over a cache's sets."""
    line = CACHE_LINE // dtype.itemsize
    return (-(-elements // line) | 1) * line


@dataclass(frozen=True)
class Machine:
    """A module carries its machine as an attribute, so a saved stage knows its target."""

    ATTRIBUTE: ClassVar[str] = "stepwell.machine"

    triple: str
    cpu: str
    features: str
    """LLVM's list, such as "+avx2,-avx512f", beyond what `cpu` implies."""
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    threads: int

    @staticmethod
    def of(module: ir.Module) -> Machine:
        if Machine.ATTRIBUTE not in module.operation.attributes:
            raise UsageError("a pass for CPUs was given IR for a GPU. Start from a CPU target.")
        return Machine(**get_attribute(module.operation, Machine.ATTRIBUTE))

    def attach_to(self, module: ir.Module) -> None:
        set_attribute(module.operation, Machine.ATTRIBUTE, dataclasses.asdict(self))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def row_pointers(self) -> int:
        """How many general registers an inner loop can spare for addresses of its own rows."""
        return 8 if self.is_x86 else 20

    def lanes(self, dtype: DType) -> int:
        """Elements in a vector register. Narrow types count as 32 bits, which they widen to."""
        return self.vector_bytes // max(4, dtype.itemsize)
