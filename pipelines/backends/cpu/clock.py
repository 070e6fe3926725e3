"""A program whose @main reads the clock between its kernels, and sums the times in an output."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from mlir import ir

from stepwell.dialects.ir import func
from stepwell.passes.cpu.lower.lower_entry_points import LowerEntryPoints, clocked_operations
from stepwell.pipelines.backends.base import TimedModel
from stepwell.pipelines.manager.pipeline import Pipeline
from stepwell.runtime.cpu.program import Program
from stepwell.runtime.memory import Array
from stepwell.runtime.model import Model
from stepwell.runtime.program import TensorSpec


def with_clock(pipeline: Pipeline) -> Pipeline:
    return pipeline.replace(LowerEntryPoints.name, LowerEntryPoints(timed=True))


def timed_model(
    planned: ir.Module, program: Program, load: Callable[[Program], Model]
) -> TimedModel:
    """`program` was built `with_clock`."""
    main, manifest = func.functions(planned)[func.MAIN], program.manifest
    unused_name = "".join(spec.name for spec in manifest.outputs) + " clock"
    clock = TensorSpec(unused_name, np.dtype(np.int64), (len(clocked_operations(main)), 2))
    model = load(replace(program, manifest=replace(manifest, outputs=(*manifest.outputs, clock))))
    timer = _Timer(model, clock.name, len(main.calls))
    return TimedModel(model, timer.run, computed_sizes=timer.computed_sizes)


class _Timer:
    """Each run on the same feeds draws the same random numbers, and so has the same sizes."""

    def __init__(self, model: Model, clock: str, calls: int) -> None:
        self._model, self._clock, self._calls = model, clock, calls
        self._feeds: Mapping[str, Array] | None = None
        self._outputs: dict[str, Array] = {}

    def run(self, feeds: Mapping[str, Array]) -> list[tuple[float, int]]:
        if feeds is not self._feeds:  # only a run can tell the shapes of the outputs
            self._outputs, self._feeds = self._first_call(feeds, None), feeds
        self._outputs[self._clock][:] = 0
        rows = self._first_call(feeds, self._outputs)[self._clock][: self._calls].tolist()
        return [(nanoseconds * 1e-9, runs) for nanoseconds, runs in rows]

    def computed_sizes(self) -> list[int]:
        return list(map(int, self._outputs[self._clock][self._calls :, 0]))

    def _first_call(
        self, feeds: Mapping[str, Array], out: Mapping[str, Array] | None
    ) -> dict[str, Array]:
        self._model.reseed(self._model.seed or 0)
        return self._model.run(feeds, out)
