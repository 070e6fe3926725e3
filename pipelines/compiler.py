"""`compile_with` and `emit`: a model's way through the stages."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

from stepwell.dialects.onnx.conversion.cuts import RunTimeValueError
from stepwell.dialects.onnx.loading.models import Source, load_model
from stepwell.dialects.onnx.loading.signature import OpenShapeError, Shapes, fed_inputs
from stepwell.pipelines.backends.registry import backend_for, backend_type
from stepwell.pipelines.driver.compilation import opened
from stepwell.pipelines.driver.settings import Settings
from stepwell.pipelines.driver.stages import print_stage
from stepwell.pipelines.dynamic.open_model import ModelWithDefaults, OpenModel
from stepwell.pipelines.manager.pipeline import Instrument, Pipeline
from stepwell.pipelines.manager.saved_ir import is_saved_ir
from stepwell.pipelines.manager.scripts import PipelineChoice
from stepwell.runtime.model import Model
from stepwell.runtime.origin import name_for
from stepwell.runtime.process.entries import enters_compiler
from stepwell.runtime.process.forks import forks_deferred


@enters_compiler
@forks_deferred()
def compile_with(source: Source, settings: Settings, name: str | None = None) -> Model:
    """One static program where the model and `settings.shapes` allow it, else an open model."""
    if is_saved_ir(source):
        return _static_model(source, settings)
    # A script runs once, and a log is read once, however many programs there are.
    pipeline = settings.pipeline_for(backend := settings.backend(), model := load_model(source))
    settings = replace(settings, pipeline=pipeline, instruments=(), disabled=(), records=None)
    open_model = functools.partial(
        OpenModel, model, backend, pipeline, settings.shapes, settings.seed
    )
    try:
        static = _static_model(model, settings)
    except (OpenShapeError, RunTimeValueError) as error:
        backend.require_runnable()  # it cannot be saved, so it must run here
        return open_model(unsaveable=str(error))
    static.origin = static.origin.named(name or name_for(source))
    if len(fed_inputs(model.graph)) == len(model.graph.input):
        return static
    return ModelWithDefaults(static, open_model())


def _static_model(source: Source, settings: Settings) -> Model:
    with opened(source, settings) as compilation:
        return compilation.build()


@enters_compiler
@forks_deferred()
def emit(
    source: Source,
    stage: str,
    target: str = "cpu",
    opt_level: int = 3,
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    records: str | os.PathLike[str] | None = None,
    *,
    pipeline: PipelineChoice = None,
    instruments: Sequence[Instrument] = (),
) -> str:
    """The IR at a stage (imported, optimized, kernels, scheduled, llvm), or `asm` or `ptx`."""
    settings = Settings(target, opt_level, shapes, threads, precision, pipeline, instruments)
    with opened(source, replace(settings, records=records)) as compilation:
        return print_stage(compilation.module, compilation.pipeline, stage)


@enters_compiler
def standard_pipeline(target: str = "cpu", opt_level: int = 3) -> Pipeline:
    """The passes that `compile` runs unless it is given others. It needs no GPU."""
    backend = backend_type(target)
    if target not in backend.targets:
        backend_for(target)  # which refuses it, unless it is another spelling
    return backend.standard_pipeline(opt_level)
