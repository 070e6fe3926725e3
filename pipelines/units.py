"""Takes a kernel out of its module, to be compiled and cached by itself."""

from mlir import ir

from stepwell.dialects.builtin import operations
from stepwell.dialects.func import Function
from stepwell.pipelines.targets import Target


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
