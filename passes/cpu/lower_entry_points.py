"""Lowers @main and @prepare to the calling convention of compiled programs."""

import time
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects import func, memref
from stepwell.dialects.builtin import operations
from stepwell.dialects.func import Function
from stepwell.passes.base import Pass
from stepwell.runtime.program import PREPARE_SYMBOL, RUN_SYMBOL

_PTR = "!llvm.ptr"
_TIMESPEC_BYTES = 16
_SYMBOLS = {func.MAIN: RUN_SYMBOL, func.PREPARE: PREPARE_SYMBOL}
_PARAMETERS = ("weights", "inputs", "outputs", "scratch", "pool")


@dataclass(frozen=True)
class LowerEntryPoints(Pass):
    """Replace the module by `int f(weights, inputs[], outputs[], scratch, pool)` for each entry.

    Kernels are compiled apart, so only their declarations stay.
    """

    name = "lower-entry-points"
    timed: bool = False
    """Whether @main has one more output, to which it writes a timespec around each kernel."""

    def apply(self, module: ir.Module) -> None:
        func.require_planned(module)
        lines = [f"llvm.func @{k.name}({_PTR}, {_PTR}, {_PTR})" for k in func.kernels(module)]
        lines += [f"llvm.func @clock_gettime(i32, {_PTR}) -> i32"] * self.timed
        for function in func.entry_points(module):
            lines += _EntryWriter(function, self.timed and function.name == func.MAIN).lines
        lowered = ir.Module.parse("\n".join(lines))
        for op in operations(module.body):
            op.erase()
        for op in operations(lowered.body):
            module.body.append(op)


class _EntryWriter:
    def __init__(self, function: Function, timed: bool) -> None:
        parameters = ", ".join(f"%{name}: {_PTR}" for name in _PARAMETERS)
        self.lines = [f"llvm.func @{_SYMBOLS[function.name]}({parameters}) -> i32 {{"]
        self._blocks = self._load_arguments(function)
        calls = function.calls
        most = self._define(
            f"llvm.mlir.constant({max([1, *(len(c.operands) for c in calls)])}) : i64"
        )
        self._buffers = self._define(f"llvm.alloca {most} x {_PTR} : (i64) -> {_PTR}")
        self._workspace = self._offset("%scratch", function.arguments[-1].type.shape[0])
        clock = self._clock(function) if timed else None
        for number, call in enumerate(calls):
            self._read_time(clock, number)
            self._launch(call)
        self._read_time(clock, len(calls))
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

    def _clock(self, function: Function) -> str:
        outputs = sum(func.OUTPUT in role for role in function.argument_roles)
        return self._define(f"llvm.load {self._slot('%outputs', outputs)} : {_PTR} -> {_PTR}")

    def _read_time(self, clock: str | None, number: int) -> None:
        if clock:
            kind = self._define(f"llvm.mlir.constant({time.CLOCK_MONOTONIC} : i32) : i32")
            place = self._offset(clock, number * _TIMESPEC_BYTES)
            self._define(f"llvm.call @clock_gettime({kind}, {place}) : (i32, {_PTR}) -> i32")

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
