"""Prints a model at one stage of its way down."""

from collections.abc import Iterable

from mlir import ir

from stepwell.dialects import func
from stepwell.dialects.builtin import operations
from stepwell.dialects.device import Gpu
from stepwell.dialects.machine import Machine
from stepwell.passes.base import run_passes
from stepwell.pipelines.codegen import generate, translate
from stepwell.pipelines.levels import Pipeline
from stepwell.pipelines.objects import effort_for, units
from stepwell.pipelines.progress import progress_bar
from stepwell.pipelines.ptx import to_ptx
from stepwell.pipelines.targets import Target, target_of
from stepwell.pipelines.units import kernel_module
from stepwell.runtime.errors import UsageError

STAGES = ("imported", "optimized", "kernels", "scheduled", "llvm", "asm")


def require_stage(stage: str, target: Target) -> None:
    if stage == "ptx" and not isinstance(target, Gpu):
        raise UsageError("only a GPU has PTX. Add a target such as cuda:sm_90, or ask for asm.")
    if stage not in (*STAGES, "ptx"):
        raise UsageError(f"there is no stage {stage!r}. Choose from: {', '.join(STAGES)}, ptx.")


def print_stage(module: ir.Module, pipeline: Pipeline, stage: str) -> str:
    """Run an imported module as far as `stage`. The module is consumed."""
    stage = "asm" if stage == "ptx" else stage
    for passes in (pipeline.optimize, pipeline.outline, pipeline.plan)[: STAGES.index(stage)]:
        run_passes(passes, module)
    if stage == "scheduled":
        module = _merged(module, _scheduled(module, pipeline))
    elif stage in ("llvm", "asm") and Gpu.is_attached_to(module):
        # Lowered together, the kernels make one module that ptxas takes as it is.
        run_passes([*pipeline.schedule, *pipeline.lower], module)
        if stage == "asm":
            return to_ptx(module)
    elif stage == "llvm":
        module = _merged(module, (lowered for _, lowered in _lowered(module, pipeline)))
    elif stage == "asm":
        return _assembly(module, pipeline)
    # Locations name ONNX nodes. Inside scheduled kernels they would all name the same ones.
    located = STAGES.index(stage) <= STAGES.index("kernels")
    return f"{module.operation.get_asm(enable_debug_info=located, use_local_scope=True)}\n"


def _scheduled(module: ir.Module, pipeline: Pipeline) -> Iterable[ir.Module]:
    entries = ir.Module.create()
    for function in func.entry_points(module):
        function.op.clone(ir.InsertionPoint(entries.body))
    yield entries
    for kernel in func.kernels(module):
        part = kernel_module(kernel, target_of(module))
        run_passes(pipeline.schedule, part)
        yield part


def _lowered(module: ir.Module, pipeline: Pipeline) -> Iterable[tuple[str, ir.Module]]:
    listed = list(units(module, pipeline))
    with progress_bar(len(listed), "lowering kernels") as advance:
        for unit in listed:
            yield unit.name, unit.lower()
            advance()


def _assembly(module: ir.Module, pipeline: Pipeline) -> str:
    machine, listings = Machine.of(module), []
    for name, lowered in _lowered(module, pipeline):
        llvm_ir = translate(lowered)
        code = generate(llvm_ir, machine, effort_for(lowered, llvm_ir), assembly=True)
        listings.append(f"/* {name} */\n{code.decode()}")
    return "\n".join(listings)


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
                ir.SymbolTable.replace_all_symbol_uses(old, f"{old}.{number}", user)
            ir.SymbolTable.set_symbol_name(op, f"{old}.{number}")
