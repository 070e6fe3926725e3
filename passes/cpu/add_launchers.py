"""Gives each lowered kernel the entry that @main calls."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import body, operations, set_attribute
from stepwell.passes.base import Pass
from stepwell.passes.cpu.make_tasks import Launch
from stepwell.passes.cpu.thread_pool import PARALLEL_FOR

_PTR = "!llvm.ptr"
_TASK_TAIL = ["i64", "i64", _PTR]  # begin, end, workspace


@dataclass(frozen=True)
class AddLaunchers(Pass):
    """Wrap each kernel as `void NAME(buffers[], workspace, pool)`, which runs all its items."""

    name = "add-launchers"

    def apply(self, module: ir.Module) -> None:
        for op in operations(module.body):
            if launch := Launch.of(op):
                name = op.attributes["sym_name"].value
                buffers = len(body(op).arguments) - len(_TASK_TAIL)
                set_attribute(op, "sym_name", f"{name}.items")
                op.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
                # The stand-in lets the wrappers parse and verify apart from the kernel.
                stand_in = f"llvm.func @{name}.items({', '.join([_PTR] * buffers + _TASK_TAIL)})"
                wrappers = (
                    _serial(name, buffers)
                    if launch.items == 1
                    else _parallel(name, buffers, launch)
                )
                parsed = ir.Module.parse(f"{stand_in}\n{wrappers}")
                for wrapper in operations(parsed.body)[1:]:
                    module.body.append(wrapper)


def _serial(name: str, buffers: int) -> str:
    return f"""
    llvm.func @{name}(%buffers: {_PTR}, %workspace: {_PTR}, %pool: {_PTR}) {{
      %begin = llvm.mlir.constant(0) : i64
      %end = llvm.mlir.constant(1) : i64
      {_unpack_and_call(name, buffers)}
    }}"""


def _parallel(name: str, buffers: int, launch: Launch) -> str:
    signature = f"({_PTR}, {_PTR}, {_PTR}, {_PTR}, i64, i64)"
    return f"""
    llvm.func @{PARALLEL_FOR}{signature}
    llvm.func internal @{name}.task(%buffers: {_PTR}, %begin: i64, %end: i64, %workspace: {_PTR}) {{
      {_unpack_and_call(name, buffers)}
    }}
    llvm.func @{name}(%buffers: {_PTR}, %workspace: {_PTR}, %pool: {_PTR}) {{
      %task = llvm.mlir.addressof @{name}.task : {_PTR}
      %size = llvm.mlir.constant({launch.workspace}) : i64
      %items = llvm.mlir.constant({launch.items}) : i64
      llvm.call @{PARALLEL_FOR}(%pool, %task, %buffers, %workspace, %size, %items)
          : {signature} -> ()
      llvm.return
    }}"""


def _unpack_and_call(name: str, buffers: int) -> str:
    loads = [
        f"%slot{n} = llvm.getelementptr %buffers[{n}] : ({_PTR}) -> {_PTR}, {_PTR}\n"
        f"%buffer{n} = llvm.load %slot{n} : {_PTR} -> {_PTR}\n"
        for n in range(buffers)
    ]
    operands = ", ".join([*(f"%buffer{n}" for n in range(buffers)), "%begin", "%end", "%workspace"])
    types = ", ".join([_PTR] * buffers + _TASK_TAIL)
    return f"{''.join(loads)}llvm.call @{name}.items({operands}) : ({types}) -> ()\nllvm.return"
