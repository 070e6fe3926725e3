"""Gives each lowered kernel the entry that @main calls."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import body, operations, set_attribute
from stepwell.passes.base import Pass
from stepwell.passes.cpu.lower.llvm_builder import LlvmBuilder, declare, integer_type, pointer_type
from stepwell.passes.cpu.lower.make_tasks import Launch
from stepwell.passes.cpu.lower.thread_pool import PARALLEL_FOR

_TASK_TAIL = 3  # arguments: begin, end and workspace


@dataclass(frozen=True)
class AddLaunchers(Pass):
    """Wrap each kernel as `void NAME(buffers[], workspace, pool)`, which runs all its items."""

    name = "add-launchers"

    def apply(self, module: ir.Module) -> None:
        for op in operations(module.body):
            if launch := Launch.of(op):
                name, buffers = (
                    op.attributes["sym_name"].value,
                    len(body(op).arguments) - _TASK_TAIL,
                )
                set_attribute(op, "sym_name", f"{name}.items")
                op.attributes["linkage"] = _internal()
                with ir.InsertionPoint(module.body):
                    if launch.items == 1:
                        _serial(name, buffers)
                    else:
                        _parallel(name, buffers, launch)


def _internal() -> ir.Attribute:
    return ir.Attribute.parse("#llvm.linkage<internal>")


def _launcher(name: str) -> LlvmBuilder:
    parameters = [pointer_type()] * 3
    return LlvmBuilder(declare(name, parameters), parameters)


def _serial(name: str, buffers: int) -> None:
    llvm = _launcher(name)
    table, workspace, _ = llvm.arguments
    _unpack_and_call(llvm, name, buffers, table, llvm.integer(0), llvm.integer(1), workspace)


def _parallel(name: str, buffers: int, launch: Launch) -> None:
    pointer, int64 = pointer_type(), integer_type()
    declare(PARALLEL_FOR, [pointer] * 4 + [int64] * 2)
    parameters = [pointer, int64, int64, pointer]
    task = LlvmBuilder(declare(f"{name}.task", parameters, linkage=_internal()), parameters)
    _unpack_and_call(task, name, buffers, *task.arguments)
    llvm = _launcher(name)
    table, workspace, pool = llvm.arguments
    address, *sizes = (
        llvm.address_of(f"{name}.task"),
        *map(llvm.integer, (launch.workspace, launch.items)),
    )
    llvm.call(PARALLEL_FOR, pool, address, table, workspace, *sizes)
    llvm.return_()


def _unpack_and_call(
    llvm: LlvmBuilder, name: str, buffers: int, table: ir.Value, *tail: ir.Value
) -> None:
    unpacked = [llvm.load(llvm.slot(table, n), llvm.pointer) for n in range(buffers)]
    llvm.call(f"{name}.items", *unpacked, *tail)
    llvm.return_()
