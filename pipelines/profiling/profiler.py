"""Times each kernel of a model, inside the model."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from stepwell.dialects.builtin import new_context
from stepwell.pipelines.backends.base import TimedModel
from stepwell.pipelines.backends.registry import AnyBackend, backend_of
from stepwell.pipelines.backends.survey import Call, ScheduleLog, survey
from stepwell.pipelines.driver.compilation import Compilation
from stepwell.pipelines.manager.saved_ir import planned_module
from stepwell.runtime.bundles.bundle import Bundle
from stepwell.runtime.memory import Array
from stepwell.runtime.process.timing import repeated


@dataclass(frozen=True)
class Profiler:
    backend: AnyBackend
    timed: TimedModel
    calls: list[Call]
    """Their `runs` are those of the last run that was measured."""
    fallbacks: set[str]
    """The kernels that were lowered as plain loops."""

    def measure_once(self, feeds: Mapping[str, Array]) -> list[float]:
        rows = self.timed.run(feeds)
        self.calls[:] = (
            call if call.runs == runs else replace(call, runs=runs)
            for call, (_, runs) in zip(self.calls, rows, strict=True)
        )
        return [seconds for seconds, _ in rows]

    def measure(self, feeds: Mapping[str, Array], seconds: float) -> list[float]:
        """The median time of each call, all its iterations together, over `seconds` of runs."""
        self.measure_once(feeds)
        runs = repeated(lambda: self.measure_once(feeds), seconds)
        return list(map(statistics.median, zip(*runs, strict=True)))


def build_profiler(compilation: Compilation) -> Profiler:
    compilation.plan()
    module, backend = compilation.module, compilation.backend
    calls, log = survey(module), ScheduleLog()
    timed = backend.timed(module, compilation.pipeline.instrumented(log), compilation.weights())
    timed.model.reseed(compilation.seed)
    return Profiler(backend, timed, calls, log.fallbacks)


def bundle_profiler(bundle: Bundle, weights: Mapping[str, Any], threads: int | None) -> Profiler:
    """No kernel is compiled again. `weights` are those that the bundle left out."""
    with new_context():
        backend = backend_of(module := planned_module(bundle))
        timed = backend.timed_bundle(module, bundle, weights, threads)
        return Profiler(backend, timed, survey(module), set(timed.fallbacks))
