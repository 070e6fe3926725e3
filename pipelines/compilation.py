"""One model on its way down: where it starts, which passes it meets, and what it becomes."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from mlir import ir

from stepwell.dialects import func
from stepwell.dialects.builtin import new_context
from stepwell.dialects.device import Gpu
from stepwell.dialects.onnx.importer import import_model
from stepwell.dialects.onnx.loading import Source, load_model
from stepwell.dialects.onnx.signature import Shapes
from stepwell.pipelines import saved_ir
from stepwell.pipelines.cache import CompiledObject, ObjectCache
from stepwell.pipelines.cuda_levels import cuda_pipeline
from stepwell.pipelines.cuda_targets import is_cuda
from stepwell.pipelines.instruments import DumpIR, Instrument
from stepwell.pipelines.levels import cpu_pipeline
from stepwell.pipelines.objects import build_program, program_from_llvm
from stepwell.pipelines.pipeline import GRAPH_PHASES, PHASES, Pipeline
from stepwell.pipelines.preparing import prepare_here
from stepwell.pipelines.provenance import folded_values, imported_digest, name_for, outline
from stepwell.pipelines.ptx import build_cuda_program, cuda_program_from_llvm
from stepwell.pipelines.scripts import PipelineChoice, chosen_pipeline
from stepwell.pipelines.sources import model_files
from stepwell.pipelines.stages import print_module
from stepwell.pipelines.targets import (
    Target,
    attach_target,
    describe_target,
    require_runnable,
    saved_target,
    target_of,
)
from stepwell.pipelines.tuning.applying import with_records
from stepwell.pipelines.tuning.float16_migration import carried_over
from stepwell.pipelines.tuning.records import Scope, read_records
from stepwell.runtime.cpu.model import CpuModel
from stepwell.runtime.cuda.model import CudaModel
from stepwell.runtime.errors import CompilerError, UsageError
from stepwell.runtime.model import Model
from stepwell.runtime.origin import Origin
from stepwell.runtime.program import Program, Weights
from stepwell.runtime.random_keys import require_seed
from stepwell.runtime.writing import real_path, require_apart

# How many phases lie behind each stage. Scheduling leaves alone the kernels that are done.
_PHASES_DONE = dict(zip(saved_ir.STAGES, (0, 1, 2, 3, len(PHASES)), strict=True))


@dataclass(frozen=True)
class Settings:
    """The arguments of `compile`, and the passes that are to be left out."""

    target: str = "cpu"
    opt_level: int = 3
    shapes: Shapes | None = None
    threads: int | None = None
    precision: str = "fp32"
    pipeline: PipelineChoice = None
    instruments: Sequence[Instrument] = ()
    device: int = 0
    weights: str | os.PathLike[str] | None = None
    disabled: Sequence[str] = ()
    records: str | os.PathLike[str] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        require_seed(self.seed)

    @property
    def is_plain(self) -> bool:
        """Whether this is -O0 on a CPU, as it comes."""
        return self.opt_level == 0 and not (is_cuda(self.target) or self.pipeline or self.disabled)

    def described(self) -> Target:
        return describe_target(self.target, self.threads, self.precision, self.device)

    def pipeline_for(self, target: Target, model: onnx.ModelProto | None = None) -> Pipeline:
        chosen = chosen_pipeline(self.pipeline, standard_for(target, self.opt_level))
        chosen = chosen.remove(*self.disabled)
        if self.records is not None:
            records = read_records(self.records, Scope.of(target))
            if model is not None:
                records += carried_over(records, model, self.shapes or {}, target, chosen)
            chosen = with_records(chosen, records)
        return chosen.instrumented(*self.instruments)


@dataclass
class Compilation:
    module: ir.Module
    pipeline: Pipeline
    """The passes that are still to run."""
    weights: Callable[[], Weights]
    device: int = 0
    origin: Origin | None = None
    """None for a program that will never be saved."""
    seed: int | None = None

    def require_unscheduled(self, purpose: str) -> None:
        if (stage := saved_ir.stage_of(self.module)) not in saved_ir.STAGES[:3]:
            raise UsageError(
                f"{purpose} cannot start from {stage}. Give the model, or IR up to kernels."
            )

    def plan(self) -> None:
        """Run the passes that take the whole model."""
        self.pipeline.run(self.module, *GRAPH_PHASES)
        self.pipeline = self.pipeline.without(*GRAPH_PHASES)
        func.require_planned(self.module)

    def build(self) -> Model:
        """The module is consumed."""
        self.weights = functools.cache(self.weights)
        self.weights()  # a file of them is checked before the wait for the compiler
        if saved_ir.is_lowered(self.module):
            model = self._build_lowered()
        else:
            if self.origin:
                self.origin = replace(self.origin, planned=self._plan_through_cache())
            else:
                self.plan()
            model = self._build_planned()
        model.origin = self.origin or model.origin
        model.reseed(self.seed)
        return model

    def _plan_through_cache(self) -> str:
        """The planned IR. No pass reads a weight, so it follows from the IR and the passes."""
        cache = ObjectCache()
        key = self.pipeline.cache_key(GRAPH_PHASES, print_module(self.module, located=True))
        if cached := cache.get(key):
            self.module = ir.Module.parse(text := cached.code.decode())
            self.pipeline = self.pipeline.without(*GRAPH_PHASES)
            return text
        self.plan()
        text = print_module(self.module, located=True)
        cache.put(key, CompiledObject(text.encode(), {}))
        return text

    def _build_lowered(self) -> Model:
        require_runnable(target := target_of(self.module))  # its @prepare is for that target alone
        if isinstance(target, Gpu):
            return CudaModel(cuda_program_from_llvm(self.module), self.weights(), self.device)
        return self.cpu_model(program_from_llvm(self.module))

    def _build_planned(self) -> Model:
        if Gpu.is_attached_to(self.module):
            program = build_cuda_program(self.module, self.pipeline)
            return CudaModel(program, self.weights(), self.device)
        return self.cpu_model(self.cpu_program())

    def cpu_program(self) -> Program:
        """Of the planned module."""
        return build_program(self.module, self.pipeline)

    def cpu_model(self, program: Program) -> Model:
        threads, raw = program.threads if program.is_parallel else 1, self.weights()
        weights = prepare_here(self.module, self.pipeline, raw) if program.cpu.obstacle else raw
        return CpuModel(program, weights, threads)


@contextlib.contextmanager
def opened(source: Source, settings: Settings) -> Iterator[Compilation]:
    """In an MLIR context of its own, between the start and the finish of the instruments."""
    with new_context():
        compilation = (_resumed if saved_ir.is_saved_ir(source) else _imported)(source, settings)
        sources = compilation.origin.sources if compilation.origin else ()
        with watched(compilation.pipeline, sources):
            yield compilation


@contextlib.contextmanager
def watched(pipeline: Pipeline, sources: Sequence[Path] = ()) -> Iterator[None]:
    dumps = [each.folder for each in pipeline.instruments if isinstance(each, DumpIR)]
    require_apart(dumps, sources)
    for each in pipeline.instruments:
        each.start(pipeline)
    yield
    for each in pipeline.instruments:
        each.finish()


def standard_for(target: Target, level: int) -> Pipeline:
    return cuda_pipeline(level) if isinstance(target, Gpu) else cpu_pipeline(level)


def import_for(
    target: Target, source: Source, shapes: Shapes | None = None
) -> tuple[ir.Module, Weights]:
    """The `imported` stage, in the current context, and its weights."""
    module, weights = import_model(load_model(source), {} if shapes is None else shapes)
    target.attach_to(module)
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise CompilerError(f"the importer made invalid IR: {error}") from error
    return module, weights


def remaining(pipeline: Pipeline, module: ir.Module) -> Pipeline:
    """Without the phases that a saved module has been through."""
    return pipeline.without(*PHASES[: _PHASES_DONE[saved_ir.stage_of(module)]])


def _imported(source: Source, settings: Settings) -> Compilation:
    if settings.weights is not None:
        raise UsageError("a file of weights goes only with saved IR. An ONNX model has its own.")
    pipeline = settings.pipeline_for(target := settings.described(), model := load_model(source))
    module, weights = import_for(target, model, settings.shapes)
    origin = Origin(
        name_for(source),
        settings.opt_level,
        graph=outline(model),
        imported=imported_digest(module),
        folded=folded_values(model, weights.folded),
        sources=model_files(source, model),
    )
    return Compilation(module, pipeline, lambda: weights, settings.device, origin, settings.seed)


def _resumed(source: Source, settings: Settings) -> Compilation:
    """`imported` suits any target. A later stage keeps the one that it was made for."""
    if settings.shapes:
        raise UsageError("saved IR has its shapes already. Give new ones with the ONNX model.")
    module = saved_ir.read_module(path := Path(str(source)))
    own = (
        None if saved_ir.stage_of(module) == "imported" else saved_target(module, settings.threads)
    )
    if (
        own
        and (settings.target, settings.precision) != ("cpu", "fp32")
        and own != settings.described()
    ):
        raise UsageError(
            f"{path} was made for another target or precision. Leave those options out."
        )
    attach_target(module, target := own or settings.described())
    pipeline = remaining(settings.pipeline_for(target), module)
    # Passes drop and regroup the weights that the IR names, so they are checked against a copy.
    original = ir.Module.parse(str(module))
    file = Path(settings.weights or saved_ir.weights_path(path))
    weights = functools.partial(saved_ir.read_weights, original, file)
    origin = Origin(name_for(path), settings.opt_level, sources=(real_path(path), real_path(file)))
    return Compilation(module, pipeline, weights, settings.device, origin, settings.seed)
