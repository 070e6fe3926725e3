"""Lowers @main and @prepare to the calling convention of compiled programs."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects import func, memref
from stepwell.dialects.builtin import operations
from stepwell.dialects.func import Function
from stepwell.passes.base import Pass
from stepwell.runtime.program import PREPARE_SYMBOL, RUN_SYMBOL

_PTR = "!llvm.ptr"
_SYMBOLS = {func.MAIN: RUN_SYMBOL, func.PREPARE: PREPARE_SYMBOL}
_PARAMETERS = ("weights", "inputs", "outputs", "scratch", "pool")


@dataclass(frozen=True)
class LowerEntryPoints(Pass):
    """Replace the module by `int f(weights, inputs[], outputs[], scratch, pool)` for each entry.

    Kernels are compiled apart, so only their declarations stay.
    """

    name = "lower-entry-points"

    def apply(self, module: ir.Module) -> None:
        lines = [f"llvm.func @{k.name}({_PTR}, {_PTR}, {_PTR})" for k in func.kernels(module)]
        for function in func.entry_points(module):
            lines += _EntryWriter(function).lines
        lowered = ir.Module.parse("\n".join(lines))
        for op in operations(module.body):
            op.erase()
        for op in operations(lowered.body):
            module.body.append(op)


class _EntryWriter:
    def __init__(self, function: Function) -> None:
        parameters = ", ".join(f"%{name}: {_PTR}" for name in _PARAMETERS)
        self.lines = [f"llvm.func @{_SYMBOLS[function.name]}({parameters}) -> i32 {{"]
        self._blocks = self._load_arguments(function)
        calls = [op for op in function.operations if op.name == "func.call"]
        most = self._define(
            f"llvm.mlir.constant({max([1, *(len(c.operands) for c in calls)])}) : i64"
        )
        self._buffers = self._define(f"llvm.alloca {most} x {_PTR} : (i64) -> {_PTR}")
        self._workspace = self._offset("%scratch", function.arguments[-1].type.shape[0])
        for call in calls:
            self._launch(call)
        self.lines += [f"llvm.return {self._status(function)} : i32", "}"]

    def _load_arguments(self, function: Function) -> dict[ir.Value, str]:
        weights, *arrays, scratch = function.arguments
        blocks, counts = {weights: "%weights", scratch: "%scratch"}, {"%inputs": 0, "%outputs": 0}
        for value, role in zip(arrays, function.argument_roles[1:-1], strict=True):
            table = "%outputs" if func.OUTPUT in role else "%inputs"
            blocks[value] = self._define(
                f"llvm.load {self._slot(table, counts[table])} : {_PTR} -> {_PTR}"
            )
            counts[table] += 1
        return blocks

    def _launch(self, call: ir.Operation) -> None:
        for position, operand in enumerate(call.operands):
            address, slot = self._address(operand), self._slot(self._buffers, position)
            self.lines.append(f"llvm.store {address}, {slot} : {_PTR}, {_PTR}")
        self.lines.append(
            f"llvm.call @{func.callee(call)}({self._buffers}, {self._workspace}, %pool)"
            f" : ({_PTR}, {_PTR}, {_PTR}) -> ()"
        )

    def _status(self, function: Function) -> str:
        if not function.results:
            return self._define("llvm.mlir.constant(0 : i32) : i32")
        cell = self._address(function.results[0].owner.operands[0])
        return self._define(f"llvm.load {cell} : {_PTR} -> i32")

    def _address(self, view: ir.Value) -> str:
        block, offset = memref.read_view(view)
        return self._offset(self._blocks[block], offset)

    def _offset(self, pointer: str, size: int) -> str:
        amount = self._define(f"llvm.mlir.constant({size}) : i64")
        return self._define(f"llvm.getelementptr {pointer}[{amount}] : ({_PTR}, i64) -> {_PTR}, i8")

    def _slot(self, table: str, position: int) -> str:
        return self._define(f"llvm.getelementptr {table}[{position}] : ({_PTR}) -> {_PTR}, {_PTR}")

    def _define(self, expression: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name
