"""Lowers @main and @prepare to the calling convention of compiled programs."""

import time
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects import control, func
from stepwell.dialects.affine import Affine, Atom
from stepwell.dialects.builtin import operations
from stepwell.dialects.func import Function
from stepwell.passes.base import Pass
from stepwell.runtime.program import PREPARE_SYMBOL, RUN_SYMBOL

_PTR = "!llvm.ptr"
_WORD_BYTES = 8
_SYMBOLS = {func.MAIN: RUN_SYMBOL, func.PREPARE: PREPARE_SYMBOL}
_PARAMETERS = ("weights", "inputs", "outputs", "scratch", "pool")


@dataclass(frozen=True)
class LowerEntryPoints(Pass):
    """Replace the module by `int f(weights, inputs[], outputs[], scratch, pool)` for each entry.

    Kernels are compiled apart, so only their declarations stay.
    """

    name = "lower-entry-points"
    timed: bool = False
    """Whether @main has one more output, to which each call adds its nanoseconds, and 1."""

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
        most = self._integer(max([1, *(len(call.operands) for call in calls)]))
        self._buffers = self._define(f"llvm.alloca {most} x {_PTR} : (i64) -> {_PTR}")
        self._workspace = self._offset("%scratch", function.arguments[-1].type.shape[0])
        self._clock = self._start_clock(function) if timed else None
        self._numbers = {call: number for number, call in enumerate(calls)}
        self._indices: list[str] = []  # of the for loops around the op that is being written
        self._write_block(function.block)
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

    def _write_block(self, block: ir.Block) -> None:
        for op in operations(block):
            if op.name == "func.call":
                self._launch(op)
                self._charge_time(op)
            elif op.name == control.IF:
                self._write_if(op)
            elif op.name == control.FOR:
                self._write_for(op)
            elif op.name == control.WHILE:
                self._write_while(op)

    # Control flow

    def _write_if(self, op: ir.Operation) -> None:
        *labels, end = self._labels("then", "else", "end")
        self.lines.append(f"llvm.cond_br {self._condition(op)}, {', '.join(labels)}")
        for label, branch in zip(labels, control.bodies(op), strict=True):
            self.lines.append(f"{label}:")
            self._write_block(branch)
            self.lines.append(f"llvm.br {end}")
        self.lines.append(f"{end}:")

    def _write_for(self, op: ir.Operation) -> None:
        test, body, end = self._labels("test", "body", "end")
        index = f"%index{len(self.lines)}"
        self.lines += [f"llvm.br {test}({self._integer(0)} : i64)", f"{test}({index}: i64):"]
        count = self._integer(control.trip_count(op))
        goes_on = self._define(f'llvm.icmp "slt" {index}, {count} : i64')
        self.lines += [f"llvm.cond_br {goes_on}, {body}, {end}", f"{body}:"]
        self._indices.append(index)
        self._write_block(control.bodies(op)[0])
        following = self._arithmetic("add", self._indices.pop(), self._integer(1))
        self.lines += [f"llvm.br {test}({following} : i64)", f"{end}:"]

    def _write_while(self, op: ir.Operation) -> None:
        test, body, end = self._labels("test", "body", "end")
        self.lines += [f"llvm.br {test}", f"{test}:"]
        self.lines += [f"llvm.cond_br {self._condition(op)}, {body}, {end}", f"{body}:"]
        self._write_block(control.bodies(op)[0])
        self.lines += [f"llvm.br {test}", f"{end}:"]

    def _labels(self, *names: str) -> list[str]:
        return [f"^{name}{len(self.lines)}" for name in names]

    def _condition(self, op: ir.Operation) -> str:
        flag = self._define(f"llvm.load {self._address(control.flag_of(op))} : {_PTR} -> i8")
        zero = self._define("llvm.mlir.constant(0 : i8) : i8")
        return self._define(f'llvm.icmp "ne" {flag}, {zero} : i8')

    # Timing

    def _start_clock(self, function: Function) -> str:
        """Gives the output that the times go to."""
        self._timespec = self._define(f"llvm.alloca {self._integer(2)} x i64 : (i64) -> {_PTR}")
        self._earlier = self._define(f"llvm.alloca {self._integer(1)} x i64 : (i64) -> {_PTR}")
        self._store(self._now(), self._earlier)
        outputs = sum(func.OUTPUT in role for role in function.argument_roles)
        return self._define(f"llvm.load {self._slot('%outputs', outputs)} : {_PTR} -> {_PTR}")

    def _charge_time(self, call: ir.Operation) -> None:
        if not self._clock:
            return
        now = self._now()
        elapsed = self._arithmetic("sub", now, self._load(self._earlier))
        self._store(now, self._earlier)
        for word, amount in enumerate((elapsed, self._integer(1)), 2 * self._numbers[call]):
            total = self._offset(self._clock, word * _WORD_BYTES)
            self._store(self._arithmetic("add", self._load(total), amount), total)

    def _now(self) -> str:
        kind = self._define(f"llvm.mlir.constant({time.CLOCK_MONOTONIC} : i32) : i32")
        self._define(f"llvm.call @clock_gettime({kind}, {self._timespec}) : (i32, {_PTR}) -> i32")
        seconds, rest = (self._load(self._offset(self._timespec, n)) for n in (0, _WORD_BYTES))
        return self._arithmetic("add", self._arithmetic("mul", seconds, self._integer(10**9)), rest)

    # Calls and addresses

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
        block, offset = control.read_view(view)
        return self._offset(self._blocks[block], offset)

    def _offset(self, pointer: str, size: Affine | int) -> str:
        amount = self._formula(Affine.of(size))
        return self._define(f"llvm.getelementptr {pointer}[{amount}] : ({_PTR}, i64) -> {_PTR}, i8")

    def _formula(self, formula: Affine) -> str:
        total = self._integer(formula.constant)
        for atom, factor in formula.terms:
            term = self._arithmetic("mul", self._atom(atom), self._integer(factor))
            total = self._arithmetic("add", total, term)
        return total

    def _atom(self, atom: Atom) -> str:
        """No planned offset divides a negative number."""
        if isinstance(atom, int):
            return self._indices[atom]
        op = "urem" if atom.kind == "mod" else "udiv"
        return self._arithmetic(op, self._formula(atom.numerator), self._integer(atom.divisor))

    def _integer(self, value: int) -> str:
        return self._define(f"llvm.mlir.constant({value}) : i64")

    def _arithmetic(self, op: str, left: str, right: str) -> str:
        return self._define(f"llvm.{op} {left}, {right} : i64")

    def _load(self, address: str) -> str:
        return self._define(f"llvm.load {address} : {_PTR} -> i64")

    def _store(self, value: str, address: str) -> None:
        self.lines.append(f"llvm.store {value}, {address} : i64, {_PTR}")

    def _slot(self, table: str, position: int) -> str:
        return self._define(f"llvm.getelementptr {table}[{position}] : ({_PTR}) -> {_PTR}, {_PTR}")

    def _define(self, expression: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name
