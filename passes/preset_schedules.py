"""Writes tuned schedules on kernels, ahead of the pass that would choose their defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from stepwell.dialects import func
from stepwell.dialects.device import Gpu
from stepwell.dialects.func import Function
from stepwell.dialects.machine import Machine
from stepwell.passes.base import Pass
from stepwell.passes.cpu import schedule as cpu_schedule
from stepwell.passes.cpu import schedule_space as cpu_space
from stepwell.passes.cuda import schedule as gpu_schedule
from stepwell.passes.cuda import schedule_space as gpu_space
from stepwell.passes.space import Space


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
                target = gpu_schedule if Gpu.is_attached_to(module) else cpu_schedule
                target.write_schedule(kernel, schedule)


def schedule_space(kernel: Function, module: ir.Module) -> Space[Any] | None:
    if Gpu.is_attached_to(module):
        return gpu_space.schedule_space(kernel, Gpu.of(module))
    return cpu_space.schedule_space(kernel, Machine.of(module))
