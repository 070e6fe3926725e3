"""Takes kernels out of their module, to be compiled and cached alone, and puts them together."""

from collections.abc import Iterable

from mlir import ir

from stepwell.dialects.builtin import operations
from stepwell.dialects.ir import func
from stepwell.dialects.ir.func import Function
from stepwell.dialects.targets.target import Target
from stepwell.pipelines.manager.pipeline import Pipeline

ENTRY_POINTS = "entry points"  # the name of their unit, beside the kernels'


def kernel_module(kernel: Function, target: Target) -> ir.Module:
    """A copy of the kernel, and of the globals that it reads, in a module of its own."""
    module = ir.Module.create()
    target.attach_to(module)
    for op in *_globals(kernel), kernel.op:
        op.clone(ir.InsertionPoint(module.body))
    return module


def entry_module(module: ir.Module) -> ir.Module:
    """A copy of the whole, for the passes on the entry points to consume."""
    copy = ir.Module.create()
    for op in operations(module.body):
        op.clone(ir.InsertionPoint(copy.body))
    return copy


def unit_text(function: Function) -> str:
    """The IR without locations, which is what the cache knows a function by."""
    ops = *_globals(function), function.op
    return "".join(op.get_asm(use_local_scope=True, assume_verified=True) for op in ops)


def _globals(kernel: Function) -> list[ir.Operation]:
    readers = [op for op in kernel.operations if op.name == "memref.get_global"]
    names = dict.fromkeys(op.attributes["name"].value for op in readers)
    return [ir.SymbolTable(kernel.op.parent)[name].operation for name in names]


def scheduled_module(planned: ir.Module, pipeline: Pipeline, target: Target) -> ir.Module:
    """The `scheduled` stage."""
    return merged(_scheduled(planned, pipeline, target), target)


def _scheduled(module: ir.Module, pipeline: Pipeline, target: Target) -> Iterable[ir.Module]:
    entries = ir.Module.create()
    for function in func.entry_points(module):
        function.op.clone(ir.InsertionPoint(entries.body))
    yield entries
    for kernel in func.kernels(module):
        part = kernel_module(kernel, target)
        pipeline.run(part, "schedule", kernel=kernel.name)
        yield part


def merged(parts: Iterable[ir.Module], target: Target) -> ir.Module:
    """One module with every part's symbols. A definition replaces a declaration."""
    whole = ir.Module.create()
    target.attach_to(whole)
    symbols: dict[str, ir.Operation] = {}
    for number, part in enumerate(parts):
        _make_globals_unique(part, number)
        for op in operations(part.body):
            name = op.attributes["sym_name"].value
            if name in symbols and not any(len(region.blocks) for region in op.regions):
                continue
            if name in symbols:
                symbols[name].erase()
            symbols[name] = op.clone(ir.InsertionPoint(whole.body)).operation
    return whole


def _make_globals_unique(part: ir.Module, number: int) -> None:
    """Tables are private to their kernel's object, so two kernels may use one name."""
    for op in operations(part.body):
        if op.name == "llvm.mlir.global" or "initial_value" in op.attributes:
            old = op.attributes["sym_name"].value
            for user in operations(part.body):
                ir.SymbolTable.replace_all_symbol_uses(old, f"{old}_{number}", user)
            ir.SymbolTable.set_symbol_name(op, f"{old}_{number}")
