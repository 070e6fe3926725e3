"""Prints a model at one stage of its way down."""

from mlir import ir

from stepwell.dialects.builtin import set_attribute
from stepwell.dialects.ir import func
from stepwell.dialects.onnx.compacting import attach_compaction, compaction_of
from stepwell.pipelines.backends.registry import BACKENDS, backend_of
from stepwell.pipelines.backends.units import scheduled_module
from stepwell.pipelines.manager import saved_ir
from stepwell.pipelines.manager.pipeline import GRAPH_PHASES, Pipeline
from stepwell.pipelines.manager.saved_ir import STAGES
from stepwell.runtime.errors import UsageError


def print_stage(module: ir.Module, pipeline: Pipeline, stage: str) -> str:
    """Run a module as far as `stage`. The module is consumed."""
    _require_reachable(module, stage)
    if stage not in STAGES:
        return backend_of(module).assembly(_at_stage(module, pipeline, "llvm"))
    compaction = compaction_of(module)
    attach_compaction(module := _at_stage(module, pipeline, stage), compaction)
    set_attribute(module.operation, saved_ir.STAGE, stage)
    return print_module(module, located=stage in STAGES[:3])


def print_module(module: ir.Module, located: bool) -> str:
    """Locations name ONNX nodes. Inside scheduled kernels they would all name the same ones."""
    return f"{module.operation.get_asm(enable_debug_info=located, use_local_scope=True)}\n"


def _require_reachable(module: ir.Module, stage: str) -> None:
    known = STAGES + backend_of(module).assembly_stages
    if stage not in known:
        others = [each.name for each in BACKENDS.values() if stage in each.assembly_stages]
        cure = (
            f"Only the target {others[0]} has it."
            if others
            else f"Choose from: {', '.join(known)}."
        )
        raise UsageError(f"there is no stage {stage!r} here. {cure}")
    if stage in STAGES[: STAGES.index(reached := saved_ir.stage_of(module))]:
        raise UsageError(f"the IR is already at {reached}, which comes after {stage}.")


def _at_stage(module: ir.Module, pipeline: Pipeline, stage: str) -> ir.Module:
    if saved_ir.is_lowered(module):
        return module
    pipeline.run(module, *GRAPH_PHASES[: STAGES.index(stage)])
    if stage in STAGES[:3]:
        return module
    func.require_planned(module)
    backend = backend_of(module)
    if stage == "scheduled":
        return scheduled_module(module, pipeline, backend.target)
    sizes = saved_ir.weight_sizes(module)
    lowered, fields = backend.lower(module, pipeline)
    saved_ir.attach_program(lowered, {**fields, "weight_sizes": sizes})
    return lowered
