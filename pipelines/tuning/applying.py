"""Puts the best records of a tuning log into a pipeline."""

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlir import ir

from stepwell.dialects.func import Function
from stepwell.passes.algorithm import Algorithm
from stepwell.passes.graph.choose_algorithms import ChooseAlgorithms, Layer
from stepwell.passes.preset_schedules import PresetSchedules, schedule_space
from stepwell.passes.space import Space
from stepwell.pipelines.pipeline import Pipeline
from stepwell.pipelines.tuning.migration import earlier_names
from stepwell.pipelines.tuning.records import Record, winners
from stepwell.runtime.errors import TuningWarning

_SCHEDULERS = ("choose-schedules", "choose-gpu-schedules")
_ALGORITHM_PASSES = ("winograd", "pack-weights", "pack-operands", "split-reductions")


def with_records(pipeline: Pipeline, records: Iterable[Record]) -> Pipeline:
    """Schedules are written while the model is planned, so tuned kernels are cached as any are."""
    best = _Best(winners(records))
    if first := first_algorithm_pass(pipeline):
        pipeline = pipeline.insert_before(first, ChooseAlgorithms(best.algorithm))
    if scheduler_of(pipeline):
        pipeline = replace(pipeline, plan=(*pipeline.plan, PresetSchedules(best.schedule)))
    return pipeline


def first_algorithm_pass(pipeline: Pipeline) -> str | None:
    return next((each.label for each in pipeline.optimize if each.label in _ALGORITHM_PASSES), None)


def scheduler_of(pipeline: Pipeline) -> str | None:
    return next((name for name in _SCHEDULERS if name in pipeline), None)


@dataclass(frozen=True)
class _Best:
    records: Mapping[str, Sequence[Record]]

    def algorithm(self, layer: Layer) -> Algorithm | None:
        found: Algorithm | None = self._first_legal(layer.key, layer.space)
        return found

    def schedule(self, kernel: Function, module: ir.Module) -> Any:
        names = itertools.chain([kernel.name], earlier_names(kernel, module))
        task = next((name for name in names if name in self.records), None)
        return self._first_legal(task, schedule_space(kernel, module)) if task else None

    def _first_legal(self, task: str, space: Space[Any] | None) -> Any:
        for record in self.records.get(task, ()):
            if space and (choice := space.checked(record.choice)) is not None:
                return choice
            problem = f"refused a record for {task}: its choice is not legal there."
            warnings.warn(problem, TuningWarning, stacklevel=1)
        return None
