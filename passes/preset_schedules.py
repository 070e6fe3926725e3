"""Writes tuned schedules on kernels, ahead of the pass that would choose their defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from stepwell.dialects.ir import func
from stepwell.dialects.ir.func import Function
from stepwell.passes.base import Pass
from stepwell.passes.target_info import target_info


@dataclass(frozen=True)
class PresetSchedules(Pass):
    """A kernel for which `choose` gives None is left for `choose-schedules`."""

    name = "preset-schedules"
    choose: Callable[[Function, ir.Module], Any] | None = field(default=None, repr=False)

    def apply(self, module: ir.Module) -> None:
        for kernel in func.kernels(module):
            if func.SCHEDULE in kernel.op.attributes or kernel.is_emitted or not self.choose:
                continue
            if (schedule := self.choose(kernel, module)) is not None:
                target_info(module).write_schedule(kernel, schedule)
