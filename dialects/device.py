"""The description of an NVIDIA GPU, from which every default tile and grid follows."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from stepwell.dialects.builtin import FLOAT16, FLOAT32, DType, get_attribute, set_attribute
from stepwell.runtime.errors import UsageError

WARP = 32
PIECE_BYTES = 16  # the widest access of one thread


@dataclass(frozen=True)
class Gpu:
    """A module carries its GPU as an attribute, so a saved stage knows its target."""

    ATTRIBUTE: ClassVar[str] = "stepwell.gpu"

    architecture: int
    """90 for sm_90."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    precision: str
    """What contractions may round their operands to: fp32, tf32 or fp16."""

    @staticmethod
    def of(module: ir.Module) -> Gpu:
        if not Gpu.is_attached_to(module):
            raise UsageError("a pass for GPUs was given IR for a CPU. Start from a CUDA target.")
        return Gpu(**get_attribute(module.operation, Gpu.ATTRIBUTE))

    @staticmethod
    def is_attached_to(module: ir.Module) -> bool:
        return Gpu.ATTRIBUTE in module.operation.attributes

    def attach_to(self, module: ir.Module) -> None:
        set_attribute(module.operation, Gpu.ATTRIBUTE, dataclasses.asdict(self))

    @property
    def has_wgmma(self) -> bool:
        """Hopper alone has it. Later GPUs use mma.sync again."""
        return self.architecture == 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it ends."""
        return self.architecture >= 90

    @property
    def chip(self) -> str:
        """What the PTX is written for. The driver compiles sm_90's for every later GPU."""
        return "sm_90a" if self.has_wgmma else f"sm_{min(self.architecture, 90)}"

    @property
    def operand_dtype(self) -> DType:
        return FLOAT16 if self.precision == "fp16" else FLOAT32
