"""`compile` and `emit`: a model's way through the stages."""

from collections.abc import Mapping

from mlir import ir

from stepwell.dialects.builtin import new_context
from stepwell.dialects.machine import Machine
from stepwell.dialects.onnx.importer import import_model
from stepwell.dialects.onnx.loading import Source, load_model
from stepwell.dialects.onnx.signature import Shapes
from stepwell.passes.base import run_passes
from stepwell.pipelines.levels import Pipeline, standard_pipeline
from stepwell.pipelines.objects import build_program
from stepwell.pipelines.stages import print_stage, require_stage
from stepwell.pipelines.targets import machine_for, runs_here
from stepwell.runtime.errors import CompilerError, UsageError
from stepwell.runtime.memory import Array
from stepwell.runtime.model import Model


def compile(
    source: Source,
    target: str = "cpu",
    opt_level: int = 3,
    shapes: Shapes | None = None,
    threads: int | None = None,
) -> Model:
    """Compile a model, prepare its weights and link it into this process.

    `source` is a path (.onnx or .onnxtxt), bytes or an `onnx.ModelProto`. `shapes` binds the open
    dimensions of inputs, or overrides declared ones. `threads` defaults to every available CPU.
    """
    pipeline, machine = standard_pipeline(opt_level), machine_for(target, threads)
    if not runs_here(target):
        raise UsageError(
            f"this machine cannot run code for {target}. Use the target 'cpu', or look at the "
            "code with `stepwell compile --emit asm`."
        )
    with new_context():
        module, weights = import_for(machine, source, shapes)
        return build_model(module, weights, pipeline)


def emit(
    source: Source,
    stage: str,
    target: str = "cpu",
    opt_level: int = 3,
    shapes: Shapes | None = None,
    threads: int | None = None,
) -> str:
    """The model's IR at a stage (imported, optimized, kernels, scheduled, llvm), or its `asm`."""
    return emit_with_weights(source, stage, target, opt_level, shapes, threads)[0]


def emit_with_weights(
    source: Source,
    stage: str,
    target: str,
    opt_level: int,
    shapes: Shapes | None,
    threads: int | None,
) -> tuple[str, Mapping[str, Array]]:
    """Like `emit`, with the raw weights that the IR names."""
    require_stage(stage)
    pipeline, machine = standard_pipeline(opt_level), machine_for(target, threads)
    with new_context():
        module, weights = import_for(machine, source, shapes)
        return print_stage(module, pipeline, stage), weights


def import_for(
    machine: Machine, source: Source, shapes: Shapes | None = None
) -> tuple[ir.Module, Mapping[str, Array]]:
    """The `imported` stage, in the current context, and its weights."""
    module, weights = import_model(load_model(source), {} if shapes is None else shapes)
    machine.attach_to(module)
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise CompilerError(f"the importer made invalid IR: {error}") from error
    return module, weights


def build_model(module: ir.Module, weights: Mapping[str, Array], pipeline: Pipeline) -> Model:
    """Take a module the rest of the way. The module is consumed."""
    run_passes([*pipeline.optimize, *pipeline.outline, *pipeline.plan], module)
    threads = Machine.of(module).threads if pipeline.threaded else 1
    return Model(build_program(module, pipeline), weights, threads)
