"""What there is to tune in a model: its distinct layers, and its distinct kernels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mlir import ir

from stepwell.dialects.builtin import get_attribute, node_names
from stepwell.dialects.ir import func
from stepwell.dialects.ir.func import Function
from stepwell.passes.base import run_passes
from stepwell.passes.graph.choose_algorithms import Layer, layers
from stepwell.passes.graph.rewriting import constant_values, main_function
from stepwell.passes.space import Point, Space, point_of
from stepwell.pipelines.backends.registry import backend_of
from stepwell.pipelines.backends.survey import Call, survey
from stepwell.pipelines.backends.units import kernel_module
from stepwell.pipelines.manager.pipeline import GRAPH_PHASES, Pipeline
from stepwell.pipelines.records.applying import first_algorithm_pass, scheduler_of
from stepwell.pipelines.records.log import Record, identity, winners
from stepwell.pipelines.tuning.samples import KernelSample, SampleSizes, kernel_sample, layer_sample


@dataclass(eq=False)
class Task:
    name: str
    nodes: tuple[str, ...]
    calls: int
    """How often one run of the model computes it."""
    sample: KernelSample
    pipeline: Pipeline
    """The passes that the sample has still to meet."""
    space: Space[Any] | None
    """None for a kernel that has no schedule to choose."""
    default: Point
    flops: int = 0
    default_seconds: float = 0
    """For one call; 0 until it has been measured."""
    problem: str = ""
    """Why its default could not be measured."""
    trials: int = 0
    """In this run."""
    spent: float = 0
    """Seconds of the budget."""
    records: list[Record] = field(default_factory=list)

    @property
    def is_layer(self) -> bool:
        return self.name.startswith("layer_")

    @property
    def latest(self) -> dict[str, Record]:
        """The last word on each choice that has been tried."""
        return {identity(record.choice): record for record in self.records}

    @property
    def best(self) -> Record | None:
        return next(iter(winners(self.records).get(self.name, ())), None)

    @property
    def ratio(self) -> float:
        """Of the time of its best kept choice to that of its default."""
        return best.ratio if (best := self.best) else 1

    @property
    def saved_seconds(self) -> float:
        """In one run of the model."""
        best = self.best
        seconds = self.default_seconds or (best and best.default_seconds) or 0
        return self.calls * seconds * (1 - self.ratio)

    def is_named(self, name: str) -> bool:
        return name == self.name or name in self.nodes


def layer_tasks(module: ir.Module, pipeline: Pipeline) -> list[Task]:
    """The layers that have more than one algorithm. The imported module is consumed."""
    if (first := first_algorithm_pass(pipeline)) is None:
        return []
    cut = pipeline.optimize.index(pipeline[first])
    run_passes(pipeline.optimize[:cut], module)
    rest = replace(pipeline, optimize=pipeline.optimize[cut:])
    sizes, target = SampleSizes.of(module), backend_of(module).target
    constants, alike = constant_values(main_function(module)), dict[str, list[Layer]]()
    for layer in layers(module, with_winograd="winograd" in pipeline):
        alike.setdefault(layer.key, []).append(layer)
    return [
        Task(
            name=key,
            nodes=tuple(name for layer in listed for name in node_names(layer.op.location)),
            calls=len(listed),
            sample=sizes.both(partial(layer_sample, listed[0].op, constants, target)),
            pipeline=rest,
            space=listed[0].space,
            default=listed[0].space.near({})[1],
        )
        for key, listed in alike.items()
        if listed[0].space.free_knobs({})
    ]


def kernel_tasks(module: ir.Module, pipeline: Pipeline) -> Iterator[Task]:
    """Every kernel of @main. The imported module is left planned."""
    pipeline.run(module, *GRAPH_PHASES)
    func.require_planned(module)
    rest = pipeline.without(*GRAPH_PHASES)
    sizes, target = SampleSizes.of(module), backend_of(module).target
    functions, alike = func.functions(module), dict[str, list[Call]]()
    for call in survey(module):
        alike.setdefault(call.kernel, []).append(call)
    for name, calls in alike.items():
        kernel = functions[name]
        space = backend_of(module).schedule_space(kernel) if scheduler_of(pipeline) else None
        yield Task(
            name=name,
            nodes=tuple(dict.fromkeys(node for call in calls for node in call.nodes)),
            calls=sum(call.at(sizes.typical).runs for call in calls),
            sample=sizes.both(partial(kernel_sample, kernel, calls[0], target)),
            pipeline=rest,
            space=space if space and space.free_knobs({}) else None,
            default=_default_schedule(kernel, module, pipeline) if space else {},
            flops=calls[0].at(sizes.typical).flops,
        )


def total_seconds(tasks: list[Task]) -> float:
    return math.fsum(task.calls * task.default_seconds for task in tasks)


def _default_schedule(kernel: Function, module: ir.Module, pipeline: Pipeline) -> Point:
    """Whatever the pipeline's own chooser makes of it, be that a user's."""
    alone = kernel_module(kernel, backend_of(module).target)
    run_passes([pipeline[scheduler_of(pipeline) or ""]], alone)
    fields = get_attribute(func.functions(alone)[kernel.name].op, func.SCHEDULE, {})
    return point_of(fields[0] if isinstance(fields, tuple) else fields)
