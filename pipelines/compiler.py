"""`compile` and `emit`: a model's way through the stages."""

from mlir import ir

from stepwell.dialects.builtin import new_context
from stepwell.dialects.device import Gpu
from stepwell.dialects.onnx.importer import import_model
from stepwell.dialects.onnx.loading import Source, load_model
from stepwell.dialects.onnx.signature import Shapes
from stepwell.passes.base import run_passes
from stepwell.pipelines.cuda_levels import cuda_pipeline
from stepwell.pipelines.levels import Pipeline, standard_pipeline
from stepwell.pipelines.objects import build_program
from stepwell.pipelines.ptx import build_cuda_program
from stepwell.pipelines.stages import print_stage, require_stage
from stepwell.pipelines.targets import Target, describe_target, runs_here, target_of
from stepwell.runtime.cpu.model import CpuModel
from stepwell.runtime.cuda.model import CudaModel
from stepwell.runtime.errors import CompilerError, UsageError
from stepwell.runtime.model import Model
from stepwell.runtime.program import Weights


def compile(
    source: Source,
    target: str = "cpu",
    opt_level: int = 3,
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    *,
    device: int = 0,
) -> Model:
    """Compile a model, ready to run.

    `source` is a path (.onnx or .onnxtxt), bytes or an `onnx.ModelProto`. `shapes` binds the open
    dimensions of inputs, or overrides declared ones. `threads` defaults to every available CPU.
    `precision` (fp32, tf32 or fp16) and `device` are for CUDA targets.
    """
    described = describe_target(target, threads, precision, device)
    pipeline = pipeline_for(described, opt_level)
    if not runs_here(target):
        raise UsageError(
            f"this machine cannot run code for {target}. Use the target 'cpu', or look at the "
            "code with `stepwell compile --emit asm`."
        )
    with new_context():
        module, weights = import_for(described, source, shapes)
        return build_model(module, weights, pipeline, device)


def emit(
    source: Source,
    stage: str,
    target: str = "cpu",
    opt_level: int = 3,
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "fp32",
) -> str:
    """The IR at a stage (imported, optimized, kernels, scheduled, llvm), or `asm` or `ptx`."""
    described = describe_target(target, threads, precision)
    return emit_with_weights(source, stage, described, opt_level, shapes)[0]


def emit_with_weights(
    source: Source, stage: str, target: Target, opt_level: int, shapes: Shapes | None
) -> tuple[str, Weights]:
    """Like `emit`, with the raw weights that the IR names."""
    require_stage(stage, target)
    pipeline = pipeline_for(target, opt_level)
    with new_context():
        module, weights = import_for(target, source, shapes)
        return print_stage(module, pipeline, stage), weights


def pipeline_for(target: Target, level: int) -> Pipeline:
    return cuda_pipeline(level) if isinstance(target, Gpu) else standard_pipeline(level)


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


def build_model(module: ir.Module, weights: Weights, pipeline: Pipeline, device: int = 0) -> Model:
    """Take a module the rest of the way. The module is consumed."""
    run_passes([*pipeline.optimize, *pipeline.outline, *pipeline.plan], module)
    target = target_of(module)
    if isinstance(target, Gpu):
        return CudaModel(build_cuda_program(module, pipeline), weights, device)
    threads = target.threads if pipeline.threaded else 1
    return CpuModel(build_program(module, pipeline), weights, threads)
