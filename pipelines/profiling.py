"""Times each kernel of a model, inside the model."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stepwell.dialects.device import Gpu
from stepwell.dialects.machine import Machine
from stepwell.passes.cpu.lower_entry_points import LowerEntryPoints
from stepwell.pipelines.compilation import Compilation
from stepwell.pipelines.objects import build_program
from stepwell.pipelines.survey import Call, ScheduleLog, survey
from stepwell.pipelines.targets import require_runnable
from stepwell.runtime.cpu.model import CpuModel
from stepwell.runtime.cuda.model import CudaModel
from stepwell.runtime.memory import Array
from stepwell.runtime.model import Model
from stepwell.runtime.program import TensorSpec

_FEWEST_RUNS = 3


@dataclass(frozen=True)
class Profiler:
    model: Model
    calls: list[Call]
    log: ScheduleLog
    measure_once: Callable[[Mapping[str, Array]], list[float]]

    def measure(self, feeds: Mapping[str, Array], seconds: float) -> list[float]:
        """The median time of each call, over runs that last `seconds` in all."""
        self.measure_once(feeds)
        runs, deadline = list[list[float]](), time.perf_counter() + seconds
        while len(runs) < _FEWEST_RUNS or time.perf_counter() < deadline:
            runs.append(self.measure_once(feeds))
        return list(map(statistics.median, zip(*runs, strict=True)))


def build_profiler(compilation: Compilation) -> Profiler:
    compilation.plan()
    calls, log = survey(compilation.module), ScheduleLog()
    compilation.pipeline = compilation.pipeline.instrumented(log)
    if not Gpu.is_attached_to(compilation.module):
        return _with_clock(compilation, calls, log)
    model = compilation.build()
    assert isinstance(model, CudaModel)
    return Profiler(model, calls, log, model.time_launches)


def _with_clock(compilation: Compilation, calls: list[Call], log: ScheduleLog) -> Profiler:
    """@main reads the clock between its kernels, into one more output."""
    require_runnable(machine := Machine.of(compilation.module))
    pipeline = compilation.pipeline.replace("lower-entry-points", LowerEntryPoints(timed=True))
    program = build_program(compilation.module, pipeline)
    name = (
        "".join(spec.name for spec in program.manifest.outputs) + " clock"
    )  # unlike any of theirs
    clock = TensorSpec(name, np.dtype(np.int64), (len(calls) + 1, 2))
    manifest = replace(program.manifest, outputs=(*program.manifest.outputs, clock))
    threads = machine.threads if program.is_parallel else 1
    model = CpuModel(replace(program, manifest=manifest), compilation.weights(), threads)
    outputs: dict[str, Array] = {}

    def measure_once(feeds: Mapping[str, Array]) -> list[float]:
        outputs.update(model.run(feeds, outputs or None))
        return list(map(float, np.diff(outputs[name], axis=0) @ (1, 1e-9)))

    return Profiler(model, calls, log, measure_once)
