"""Lowers @main and @prepare to the calling convention of compiled programs."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import get_attribute, operations
from stepwell.dialects.extents import Extent, is_open, parse
from stepwell.dialects.ir import control, func
from stepwell.dialects.ir.affine import Affine, Atom
from stepwell.dialects.ir.func import Function
from stepwell.dialects.ir.sizes import Definition, Requirement, read_extent
from stepwell.passes.base import Pass
from stepwell.passes.cpu.lower.add_launchers import WORKSPACE
from stepwell.passes.cpu.lower.llvm_builder import LlvmBuilder, declare, integer_type, pointer_type
from stepwell.passes.cpu.lower.sizing import Sizing
from stepwell.passes.memory.appending import SPARE
from stepwell.runtime.cpu.program import PREPARE_SYMBOL, RUN_SYMBOL

_WORD_BYTES = 8
_SYMBOLS = {func.MAIN: RUN_SYMBOL, func.PREPARE: PREPARE_SYMBOL}


@dataclass(frozen=True)
class LowerEntryPoints(Pass):
    """Replace the module by `int f(weights, inputs[], outputs[], scratch, pool)` for each entry.

    Kernels are compiled apart, so only their declarations stay. With open extents, the last
    input is the table of `runtime/sizes.py`.
    """

    name = "lower-entry-points"
    timed: bool = False
    """Whether @main has one more output, to which each call adds its nanoseconds, and 1."""

    def apply(self, module: ir.Module) -> None:
        func.require_planned(module)
        lowered, pointer = ir.Module.create(), pointer_type()
        with ir.InsertionPoint(lowered.body):
            for kernel in func.kernels(module):
                declare(kernel.name, [pointer] * 3)
                if kernel.symbols:
                    declare(kernel.name + WORKSPACE, [pointer, integer_type()], integer_type())
            if self.timed:
                declare("clock_gettime", [integer_type(32), pointer], integer_type(32))
            for function in func.entry_points(module):
                _EntryPoint(function).build(self.timed and function.name == func.MAIN)
        for op in operations(module.body):
            op.erase()
        for op in operations(lowered.body):
            module.body.append(op)


class _EntryPoint:
    def __init__(self, function: Function) -> None:
        parameters = [pointer_type()] * 5
        declared = declare(_SYMBOLS[function.name], parameters, integer_type(32))
        self._function, self._llvm = function, LlvmBuilder(declared, parameters)
        self._indices: list[ir.Value] = []  # of the for loops around the op that is being built

    def build(self, timed: bool) -> None:
        function, llvm = self._function, self._llvm
        _, inputs, outputs, self._scratch, self._pool = llvm.arguments
        self._blocks, self._late_caches = self._load_arguments(), _late_caches(function)
        most = max([1, *(len(call.operands) for call in function.calls)])
        self._buffers = llvm.allocate(most, llvm.pointer)
        self._stages = list(map(parse, function.argument_roles[-1].get(func.ARENA, ())))
        if self._stages:
            count = sum(func.INPUT in role for role in function.argument_roles)
            words = llvm.load(llvm.slot(inputs, count), llvm.pointer)
            self._sizing = Sizing(llvm, function, words, self._buffers)
        else:
            self._workspace = self._offset(self._scratch, function.arguments[-1].type.shape[0])
        self._clock = _Clock(llvm, function, outputs) if timed else None
        self._build_block(function.block)
        llvm.return_(self._status())

    def _load_arguments(self) -> dict[ir.Value, ir.Value]:
        llvm, (weights, *arrays, scratch) = self._llvm, self._function.arguments
        blob, inputs, outputs, arena, _ = llvm.arguments
        blocks, counts = {weights: blob, scratch: arena}, {inputs: 0, outputs: 0}
        for value, role in zip(arrays, self._function.argument_roles[1:-1], strict=True):
            table = outputs if func.OUTPUT in role else inputs
            blocks[value] = llvm.load(llvm.slot(table, counts[table]), llvm.pointer)
            counts[table] += 1
        return blocks

    def _build_block(self, block: ir.Block) -> None:
        for op in operations(block):
            if op.name == "func.call":
                self._launch(op)
            elif op.name == control.IF:
                self._build_if(op)
            elif op.name == control.FOR:
                self._build_for(op)
            elif op.name == control.WHILE:
                self._build_while(op)
            elif requirement := Requirement.of(op):
                self._sizing.check(requirement)
            elif definition := Definition.of(op):
                self._define(definition, op)

    # Open extents

    def _define(self, definition: Definition, op: ir.Operation) -> None:
        llvm = self._llvm
        self._sizing.define(definition, lambda view: llvm.load(self._address(view), llvm.int64))
        if self._clock and definition.formula is None:
            self._clock.note_size(op, self._extent(definition.symbol))
        if definition.symbol in self._stages:
            ops = operations(op.block)
            self._sizing.reserve(definition.symbol, [*_calls_of_stage(ops[ops.index(op) + 1 :])])
            self._workspace = self._offset(self._scratch, definition.symbol)

    def _extent(self, extent: Extent) -> ir.Value:
        """It is no larger than a size that was checked."""
        return self._sizing.unchecked(extent) if is_open(extent) else self._llvm.integer(extent)

    def _build_body(self, block: ir.Block) -> None:
        workspace = self._workspace  # the body may have stages of its own
        with self._sizing.in_a_branch() if self._stages else contextlib.nullcontext():
            self._build_block(block)
        self._workspace = workspace

    # Control flow

    def _build_if(self, op: ir.Operation) -> None:
        llvm = self._llvm
        then, otherwise, end = (llvm.new_block() for _ in range(3))
        llvm.branch(self._condition(op), then, otherwise)
        for block, branch in zip((then, otherwise), control.bodies(op), strict=True):
            llvm.enter(block)
            self._build_body(branch)
            llvm.jump(end)
        llvm.enter(end)

    def _build_for(self, op: ir.Operation) -> None:
        llvm = self._llvm
        test, body, end = llvm.new_block(llvm.int64), llvm.new_block(), llvm.new_block()
        llvm.jump(test, llvm.integer(0))
        llvm.enter(test)
        self._indices.append(index := test.arguments[0])
        llvm.branch(llvm.compare("slt", index, self._extent(control.trip_count(op))), body, end)
        llvm.enter(body)
        self._build_body(control.bodies(op)[0])
        llvm.jump(test, llvm.arithmetic("add", self._indices.pop(), llvm.integer(1)))
        llvm.enter(end)

    def _build_while(self, op: ir.Operation) -> None:
        llvm = self._llvm
        test, body, end = (llvm.new_block() for _ in range(3))
        llvm.jump(test)
        llvm.enter(test)
        llvm.branch(self._condition(op), body, end)
        llvm.enter(body)
        self._build_body(control.bodies(op)[0])
        llvm.jump(test)
        llvm.enter(end)

    def _condition(self, op: ir.Operation) -> ir.Value:
        flag = self._llvm.load(self._address(control.flag_of(op)), integer_type(8))
        return self._llvm.compare("ne", flag, self._llvm.integer(0, bits=8))

    # Calls and addresses

    def _launch(self, call: ir.Operation) -> None:
        llvm = self._llvm
        for position, operand in enumerate(call.operands):
            extent = read_extent(operand)
            value = self._address(operand) if extent is None else self._extent(extent)
            llvm.store(value, llvm.slot(self._buffers, position))
        llvm.call(func.callee(call), self._buffers, self._workspace, self._pool)
        if self._clock:
            self._clock.charge(call)

    def _status(self) -> ir.Value:
        if not (results := self._function.results):
            return self._llvm.integer(0, bits=32)
        return self._llvm.load(self._address(results[0].owner.operands[0]), integer_type(32))

    def _address(self, view: ir.Value) -> ir.Value:
        block, offset = control.read_view(view)
        address = self._offset(self._blocks[block], offset)
        if (output := self._late_caches.get(get_attribute(view.owner, func.ALLOCATION))) is None:
            return address
        llvm, (argument, start) = self._llvm, output
        has_room = llvm.compare("sgt", self._extent(SPARE), llvm.integer(0))
        return llvm.select(has_room, self._offset(self._blocks[argument], offset - start), address)

    def _offset(self, pointer: ir.Value, size: Affine | int) -> ir.Value:
        return self._llvm.offset(pointer, self._formula(Affine.of(size)))

    def _formula(self, formula: Affine) -> ir.Value:
        llvm = self._llvm
        total = self._extent(formula.constant)
        for atom, factor in formula.terms:
            term = llvm.arithmetic("mul", self._atom(atom), self._extent(factor))
            total = llvm.arithmetic("add", total, term)
        return total

    def _atom(self, atom: Atom) -> ir.Value:
        """No planned offset divides a negative number."""
        if isinstance(atom, int):
            return self._indices[atom]
        operands = self._formula(atom.numerator), self._extent(atom.divisor)
        return self._llvm.arithmetic("urem" if atom.kind == "mod" else "udiv", *operands)


def _late_caches(function: Function) -> dict[int, tuple[ir.Value, Extent]]:
    """Outputs that lie in the scratch unless the caller has room for them, by their allocations.

    Each has its argument, and its offset in the scratch.
    """
    return {
        role[func.ALLOCATION]: (argument, parse(str(role[func.IN_ARENA])))
        for argument, role in zip(function.arguments, function.argument_roles, strict=True)
        if func.APPENDS in role and func.IN_ARENA in role
    }


def clocked_operations(main: Function) -> list[ir.Operation]:
    """The calls, and then the definitions of the sizes that kernels compute."""
    defined = ((op, Definition.of(op)) for op in main.graph_operations)
    return [*main.calls, *(op for op, each in defined if each and each.formula is None)]


def _calls_of_stage(ops: Sequence[ir.Operation]) -> Iterator[ir.Operation]:
    """Definitions stand only between stages."""
    for op in itertools.takewhile(lambda each: not Definition.of(each), ops):
        if op.name == "func.call":
            yield op
        for body in control.bodies(op):
            yield from _calls_of_stage(operations(body))


class _Clock:
    """Keeps two words for each of `clocked_operations`, in the output after the model's last."""

    def __init__(self, llvm: LlvmBuilder, function: Function, outputs: ir.Value) -> None:
        self._llvm, self._numbers = (
            llvm,
            {op: n for n, op in enumerate(clocked_operations(function))},
        )
        self._timespec, self._earlier = llvm.allocate(2, llvm.int64), llvm.allocate(1, llvm.int64)
        llvm.store(self._now(), self._earlier)
        last = sum(func.OUTPUT in role for role in function.argument_roles)
        self._totals = llvm.load(llvm.slot(outputs, last), llvm.pointer)

    def charge(self, call: ir.Operation) -> None:
        llvm, now = self._llvm, self._now()
        elapsed = llvm.arithmetic("sub", now, llvm.load(self._earlier, llvm.int64))
        llvm.store(now, self._earlier)
        for word, amount in enumerate((elapsed, llvm.integer(1)), 2 * self._numbers[call]):
            total = self._word(self._totals, word)
            llvm.store(llvm.arithmetic("add", llvm.load(total, llvm.int64), amount), total)

    def note_size(self, definition: ir.Operation, value: ir.Value) -> None:
        self._llvm.store(value, self._word(self._totals, 2 * self._numbers[definition]))

    def _now(self) -> ir.Value:
        llvm, kind = self._llvm, self._llvm.integer(time.CLOCK_MONOTONIC, bits=32)
        llvm.call("clock_gettime", kind, self._timespec, result=integer_type(32))
        seconds, rest = (llvm.load(self._word(self._timespec, n), llvm.int64) for n in (0, 1))
        return llvm.arithmetic("add", llvm.arithmetic("mul", seconds, llvm.integer(10**9)), rest)

    def _word(self, table: ir.Value, number: int) -> ir.Value:
        return self._llvm.offset(table, self._llvm.integer(number * _WORD_BYTES))
