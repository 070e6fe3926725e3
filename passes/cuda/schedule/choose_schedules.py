"""Writes a schedule on each kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mlir import ir

from stepwell.dialects.ir import func
from stepwell.dialects.targets.device import Gpu
from stepwell.passes.base import Pass
from stepwell.passes.cuda.kernel import Kernel, read_kernel
from stepwell.passes.cuda.schedule.default_schedule import default_schedule
from stepwell.passes.cuda.schedules import Schedule, write_schedule


@dataclass(frozen=True)
class ChooseGpuSchedules(Pass):
    """A kernel that already has a schedule keeps it."""

    name = "choose-gpu-schedules"
    choose: Callable[[Kernel, Gpu], Schedule] = field(default=default_schedule, repr=False)

    def apply(self, module: ir.Module) -> None:
        for function in func.kernels(module):
            if func.SCHEDULE not in function.op.attributes and not function.is_emitted:
                write_schedule(function, self.choose(read_kernel(function), Gpu.of(module)))
