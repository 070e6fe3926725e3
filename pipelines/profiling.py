"""Times each kernel of a model, inside the model."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from stepwell.dialects import func
from stepwell.dialects.device import Gpu
from stepwell.dialects.machine import Machine
from stepwell.passes.cpu.lower_entry_points import LowerEntryPoints
from stepwell.pipelines.compilation import Compilation
from stepwell.pipelines.ptx import launched_calls
from stepwell.pipelines.survey import Call, ScheduleLog, survey
from stepwell.pipelines.targets import require_runnable
from stepwell.runtime.cuda.model import CudaModel
from stepwell.runtime.memory import Array, allocate_array
from stepwell.runtime.model import Model
from stepwell.runtime.program import TensorSpec

T = TypeVar("T")
_FEWEST_RUNS = 3


def repeated(measure: Callable[[], T], seconds: float) -> list[T]:
    """As many measurements as `seconds` allow, but never too few to have a median."""
    found, deadline = list[T](), time.perf_counter() + seconds
    while len(found) < _FEWEST_RUNS or time.perf_counter() < deadline:
        found.append(measure())
    return found


@dataclass(frozen=True)
class Profiler:
    model: Model
    calls: list[Call]
    """On a CPU, their `runs` are those of the last run that was measured."""
    log: ScheduleLog
    measure_once: Callable[[Mapping[str, Array]], list[float]]

    def measure(self, feeds: Mapping[str, Array], seconds: float) -> list[float]:
        """The median time of each call, all its iterations together, over `seconds` of runs."""
        self.measure_once(feeds)
        runs = repeated(lambda: self.measure_once(feeds), seconds)
        return list(map(statistics.median, zip(*runs, strict=True)))


def build_profiler(compilation: Compilation) -> Profiler:
    compilation.plan()
    calls, log = survey(compilation.module), ScheduleLog()
    compilation.pipeline = compilation.pipeline.instrumented(log)
    if not Gpu.is_attached_to(compilation.module):
        return _with_clock(compilation, calls, log)
    main = func.functions(compilation.module)[func.MAIN]
    numbers = {op: number for number, op in enumerate(main.calls)}
    launched = np.array([numbers[op] for op, _ in launched_calls(main)], np.int64)
    model = compilation.build()
    assert isinstance(model, CudaModel)

    def measure_once(feeds: Mapping[str, Array]) -> list[float]:
        return list(map(float, np.bincount(launched, model.time_launches(feeds), len(calls))))

    return Profiler(model, calls, log, measure_once)


def _with_clock(compilation: Compilation, calls: list[Call], log: ScheduleLog) -> Profiler:
    """@main reads the clock between its kernels, and sums the times in one more output."""
    require_runnable(Machine.of(compilation.module))
    timed = LowerEntryPoints(timed=True)
    compilation.pipeline = compilation.pipeline.replace("lower-entry-points", timed)
    program = compilation.cpu_program()
    names = [spec.name for spec in program.manifest.outputs]
    clock = TensorSpec(f"{''.join(names)} clock", np.dtype(np.int64), (len(calls), 2))  # a new name
    manifest = replace(program.manifest, outputs=(*program.manifest.outputs, clock))
    model = compilation.cpu_model(replace(program, manifest=manifest))
    outputs = {
        spec.name: allocate_array(spec.shape, spec.dtype, "outputs") for spec in model.outputs
    }

    def measure_once(feeds: Mapping[str, Array]) -> list[float]:
        outputs[clock.name][:] = 0
        nanoseconds, runs = model.run(feeds, outputs)[clock.name].T.tolist()
        calls[:] = (
            c if c.runs == n else replace(c, runs=n) for c, n in zip(calls, runs, strict=True)
        )
        return [each * 1e-9 for each in nanoseconds]

    return Profiler(model, calls, log, measure_once)
