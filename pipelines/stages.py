"""Prints a model at one stage of its way down."""

from collections.abc import Iterable
from typing import Any

from mlir import ir

from stepwell.dialects import func
from stepwell.dialects.builtin import operations, set_attribute
from stepwell.dialects.device import Gpu
from stepwell.dialects.machine import Machine
from stepwell.pipelines import saved_ir
from stepwell.pipelines.objects import assembly, lowered_units
from stepwell.pipelines.pipeline import GRAPH_PHASES, Pipeline
from stepwell.pipelines.ptx import describe_program, to_ptx
from stepwell.pipelines.saved_ir import STAGES
from stepwell.pipelines.targets import target_of
from stepwell.pipelines.units import kernel_module
from stepwell.runtime.bundle import manifest_fields
from stepwell.runtime.cuda.bundle import program_fields
from stepwell.runtime.errors import UsageError

_CODE = ("asm", "ptx")


def print_stage(module: ir.Module, pipeline: Pipeline, stage: str) -> str:
    """Run a module as far as `stage`. The module is consumed."""
    _require_reachable(module, stage)
    if stage in _CODE:
        lowered = _at_stage(module, pipeline, "llvm")
        return (
            to_ptx(lowered)
            if Gpu.is_attached_to(lowered)
            else assembly(lowered, Machine.of(lowered))
        )
    module = _at_stage(module, pipeline, stage)
    set_attribute(module.operation, saved_ir.STAGE, stage)
    return print_module(module, located=stage in STAGES[:3])


def print_module(module: ir.Module, located: bool) -> str:
    """Locations name ONNX nodes. Inside scheduled kernels they would all name the same ones."""
    return f"{module.operation.get_asm(enable_debug_info=located, use_local_scope=True)}\n"


def _require_reachable(module: ir.Module, stage: str) -> None:
    if stage == "ptx" and not Gpu.is_attached_to(module):
        raise UsageError("only a GPU has PTX. Add a target such as cuda:sm_90, or ask for asm.")
    if stage not in STAGES + _CODE:
        raise UsageError(f"there is no stage {stage!r}. Choose from: {', '.join(STAGES + _CODE)}.")
    if stage in STAGES[: STAGES.index(reached := saved_ir.stage_of(module))]:
        raise UsageError(f"the IR is already at {reached}, which comes after {stage}.")


def _at_stage(module: ir.Module, pipeline: Pipeline, stage: str) -> ir.Module:
    if saved_ir.is_lowered(module):
        return module
    pipeline.run(module, *GRAPH_PHASES[: STAGES.index(stage)])
    if stage in STAGES[:3]:
        return module
    func.require_planned(module)
    if stage == "scheduled":
        return _merged(module, _scheduled(module, pipeline))
    sizes = saved_ir.weight_sizes(module)
    lowered, fields = (_lowered_for_gpu if Gpu.is_attached_to(module) else _lowered_for_cpu)(
        module, pipeline
    )
    saved_ir.attach_program(lowered, {**fields, "weight_sizes": sizes})
    return lowered


def _scheduled(module: ir.Module, pipeline: Pipeline) -> Iterable[ir.Module]:
    entries = ir.Module.create()
    for function in func.entry_points(module):
        function.op.clone(ir.InsertionPoint(entries.body))
    yield entries
    for kernel in func.kernels(module):
        part = kernel_module(kernel, target_of(module))
        pipeline.run(part, "schedule", kernel=kernel.name)
        yield part


def _lowered_for_cpu(module: ir.Module, pipeline: Pipeline) -> tuple[ir.Module, dict[str, Any]]:
    parts, manifest = lowered_units(module, pipeline)
    return _merged(module, parts), manifest_fields(manifest)


def _lowered_for_gpu(module: ir.Module, pipeline: Pipeline) -> tuple[ir.Module, dict[str, Any]]:
    """Lowered together, the kernels make one module that ptxas takes as it is."""
    scheduled = _merged(module, _scheduled(module, pipeline))
    fields = program_fields(describe_program(scheduled))
    pipeline.run(scheduled, "lower", kernel="all kernels")
    return scheduled, fields


def _merged(original: ir.Module, parts: Iterable[ir.Module]) -> ir.Module:
    """One module with every part's symbols. A definition replaces a declaration."""
    merged = ir.Module.create()
    target_of(original).attach_to(merged)
    symbols: dict[str, ir.Operation] = {}
    for number, part in enumerate(parts):
        _make_globals_unique(part, number)
        for op in operations(part.body):
            name = op.attributes["sym_name"].value
            if name in symbols and not any(len(region.blocks) for region in op.regions):
                continue
            if name in symbols:
                symbols[name].erase()
            symbols[name] = op.clone(ir.InsertionPoint(merged.body)).operation
    return merged


def _make_globals_unique(part: ir.Module, number: int) -> None:
    """Tables are private to their kernel's object, so two kernels may use one name."""
    for op in operations(part.body):
        if op.name == "llvm.mlir.global" or "initial_value" in op.attributes:
            old = op.attributes["sym_name"].value
            for user in operations(part.body):
                ir.SymbolTable.replace_all_symbol_uses(old, f"{old}_{number}", user)
            ir.SymbolTable.set_symbol_name(op, f"{old}_{number}")
