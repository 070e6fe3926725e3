"""A program whose @main reads the clock between its kernels, and sums the times in an output."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from mlir import ir

from stepwell.dialects.ir import func
from stepwell.passes.cpu.lower.lower_entry_points import LowerEntryPoints
from stepwell.pipelines.backends.base import TimedModel
from stepwell.pipelines.manager.pipeline import Pipeline
from stepwell.runtime.cpu.program import Program
from stepwell.runtime.memory import Array, allocate_array
from stepwell.runtime.model import Model
from stepwell.runtime.program import TensorSpec


def with_clock(pipeline: Pipeline) -> Pipeline:
    return pipeline.replace(LowerEntryPoints.name, LowerEntryPoints(timed=True))


def timed_model(
    planned: ir.Module, program: Program, load: Callable[[Program], Model]
) -> TimedModel:
    """`program` was built `with_clock`."""
    calls, manifest = func.functions(planned)[func.MAIN].calls, program.manifest
    unused_name = "".join(spec.name for spec in manifest.outputs) + " clock"
    clock = TensorSpec(unused_name, np.dtype(np.int64), (len(calls), 2))
    model = load(replace(program, manifest=replace(manifest, outputs=(*manifest.outputs, clock))))
    outputs = {s.name: allocate_array(s.shape, s.dtype, "outputs") for s in model.outputs}

    def run(feeds: Mapping[str, Array]) -> list[tuple[float, int]]:
        outputs[clock.name][:] = 0
        rows = model.run(feeds, outputs)[clock.name].tolist()
        return [(nanoseconds * 1e-9, runs) for nanoseconds, runs in rows]

    return TimedModel(model, run)
