"""Gives each kernel the form that the thread pool calls, and takes allocation out of it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import (
    before,
    dtype_of,
    get_attribute,
    nested_operations,
    set_attribute,
)
from stepwell.dialects.ir import func, memref
from stepwell.dialects.ir.func import Function
from stepwell.dialects.ir.vector import PARALLEL
from stepwell.passes.base import Pass
from stepwell.passes.memory.arena import Allocation, assign_offsets

_ATTRIBUTE = "stepwell.launch"


@dataclass(frozen=True)
class Launch:
    """How many independent items a kernel has, and the bytes that a thread needs to run them."""

    items: int
    workspace: int

    @staticmethod
    def of(function: ir.Operation) -> Launch | None:
        fields = get_attribute(function, _ATTRIBUTE)
        return fields and Launch(**fields)


@dataclass(frozen=True)
class MakeTasks(Pass):
    """Add the arguments `(begin, end, workspace)` to each kernel.

    Its parallel loop, if it has one, then runs from `begin` to `end`, and each of its
    allocations is a view of `workspace`.
    """

    name = "make-tasks"

    def apply(self, module: ir.Module) -> None:
        for kernel in func.kernels(module):
            items = _bound_parallel_loop(kernel)
            launch = Launch(items, _move_allocations_to_workspace(kernel))
            set_attribute(kernel.op, _ATTRIBUTE, dataclasses.asdict(launch))
            # No kernel writes an element that it can reach through another argument.
            apart = {"llvm.noalias": ir.UnitAttr.get()}
            is_buffer = [isinstance(value.type, ir.MemRefType) for value in kernel.arguments]
            kernel.update_signature([apart if buffer else {} for buffer in is_buffer])


def _bound_parallel_loop(kernel: Function) -> int:
    begin, end = (kernel.add_argument(ir.IndexType.get()) for _ in range(2))
    for op in kernel.operations:
        if PARALLEL in op.attributes:
            items = int(op.operands[1].owner.attributes["value"].value)
            op.operands[0], op.operands[1] = begin, end
            return items
    return 1


def _move_allocations_to_workspace(kernel: Function) -> int:
    allocations = _lifetimes(kernel)
    size = assign_offsets(allocations.values())
    workspace = kernel.add_argument(memref.bytes_type(size))
    for op, allocation in allocations.items():
        with before(op):
            view = memref.view(workspace, allocation.offset, op.result.type)
        op.result.replace_all_uses_with(view)
        op.erase()
    return size


def _lifetimes(kernel: Function) -> dict[ir.Operation, Allocation]:
    """Each memref.alloc, live over the function-level ops that may touch it or a view of it."""
    if func.SCHEDULE in kernel.op.attributes:  # an emitter allocates first, for the whole kernel
        listed = (op for op in kernel.operations if op.name == "memref.alloc")
        return {op: Allocation(_size(op), first=0) for op in listed}
    allocations: dict[ir.Operation, Allocation] = {}
    aliases: dict[ir.Value, set[Allocation]] = {}
    for step, outer in enumerate(kernel.operations):
        touched: set[Allocation] = set()
        for op in nested_operations(outer):
            if op.name == "memref.alloc":
                touched.add(allocations.setdefault(op, Allocation(_size(op))))
            elif aliases:
                touched.update(*(aliases.get(operand, ()) for operand in op.operands))
        for allocation in touched:
            allocation.use_at(step)
        aliases |= {r: touched for r in outer.results if isinstance(r.type, ir.MemRefType)}
    return allocations


def _size(allocation: ir.Operation) -> int:
    shaped = allocation.result.type
    return int(math.prod(shaped.shape) * dtype_of(shaped.element_type).itemsize)
