"""Functions, and the attributes that say what a model's arguments and results are."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import (
    Shape,
    body,
    create,
    from_attribute,
    is_used,
    operations,
    per_context,
    set_attribute,
)
from stepwell.dialects.extents import Extent, hint, parse, symbols_of
from stepwell.dialects.ir import control
from stepwell.dialects.ir.sizes import FORMULA, Requirement
from stepwell.runtime.errors import UsageError

MAIN, PREPARE = "main", "prepare"

# Roles of the arguments and results of @main and @prepare.
INPUT = "stepwell.input"  # the ONNX name
OUTPUT = "stepwell.output"  # the ONNX name
DTYPE = "stepwell.dtype"  # NumPy's name for an input's or output's type; MLIR's has no sign
WEIGHT = "stepwell.weight"  # the name of a raw weight
PREPARED = "stepwell.prepared"  # which result of @prepare this is
FAULTS = "stepwell.faults"  # on the status result: what each status from 1 on means
SHAPE = "stepwell.shape"  # of an input or output, once it is an array of bytes
COPIED = (
    "stepwell.copied"  # on the weights blob: the name, offset and size of each raw weight in it
)

ARENA = "stepwell.arena"  # on an open scratch: the symbol of its size in each stage
IN_ARENA = "stepwell.in_arena"  # on an output whose size is computed: its offset in the scratch
APPENDS = "stepwell.appends"  # on an output: the input that it extends, the axis, and the new rows
NODES = "stepwell.nodes"  # on a call: the ONNX nodes that it computes
ALLOCATION = "stepwell.allocation"  # on a view: a number that parts of one tensor share
SCHEDULE = "stepwell.schedule"  # on a kernel: every choice that its emitter needs
DECLINED = "stepwell.declined"  # on an op, call or kernel: optimisations not made, and why

Roles = Mapping[str, Any]
_read_roles = per_context(from_attribute)


@dataclass(frozen=True)
class Function:
    """A func.func of one block."""

    op: ir.Operation

    @staticmethod
    def create(module: ir.Module, name: str, arguments: Sequence[ir.Type] = ()) -> Function:
        """An empty function at the end of `module`. Fill it, then call `finish`."""
        signature = ir.TypeAttr.get(ir.FunctionType.get(list(arguments), []))
        with ir.InsertionPoint(module.body), ir.Location.unknown():
            symbol = ir.StringAttr.get(name)
            op = create("func.func", regions=1, sym_name=symbol, function_type=signature)
            op.regions[0].blocks.append(*arguments)
        return Function(op)

    @property
    def name(self) -> str:
        return str(self.op.attributes["sym_name"].value)

    @property
    def block(self) -> ir.Block:
        return body(self.op)

    @property
    def arguments(self) -> list[ir.Value]:
        return list(self.block.arguments)

    @property
    def operations(self) -> list[ir.Operation]:
        """Every op but the return."""
        return operations(self.block)[:-1]

    @property
    def graph_operations(self) -> list[ir.Operation]:
        """Like `operations`, with the bodies of control flow."""
        return control.graph_operations(self.block)

    @property
    def calls(self) -> list[ir.Operation]:
        """Those inside control flow too."""
        return [op for op in self.graph_operations if op.name == "func.call"]

    @property
    def is_emitted(self) -> bool:
        """Whether a kernel on buffers has no linalg or tensors left."""
        return not any(op.name.startswith(("linalg.", "bufferization.")) for op in self.operations)

    @property
    def terminator(self) -> ir.Operation:
        return control.terminator(self.block)

    @property
    def results(self) -> list[ir.Value]:
        return list(self.terminator.operands)

    @property
    def argument_roles(self) -> list[Roles]:
        return self._roles("arg_attrs") or [{}] * len(self.block.arguments)

    @property
    def result_roles(self) -> list[Roles]:
        return self._roles("res_attrs") or [{}] * len(self.results)

    def _roles(self, name: str) -> list[Roles]:
        return list(_read_roles(self.op.attributes[name])) if name in self.op.attributes else []

    @property
    def symbols(self) -> list[Extent]:
        """Those that a kernel on buffers takes, after its buffers."""
        return [parse(role[FORMULA]) for role in self.argument_roles if FORMULA in role]

    def rename(self, name: str) -> None:
        set_attribute(self.op, "sym_name", name)

    def add_argument(self, argument_type: ir.Type) -> ir.Value:
        """A new last argument. Call `update_signature` or `finish` once all are added."""
        return self.block.add_argument(argument_type, ir.Location.unknown())

    def finish(
        self,
        results: Sequence[ir.Value] = (),
        argument_roles: Sequence[Roles] | None = None,
        result_roles: Sequence[Roles] | None = None,
    ) -> None:
        with ir.InsertionPoint(self.block), ir.Location.unknown():
            create("func.return", results)
        if result_roles:
            set_attribute(self.op, "res_attrs", result_roles)
        self.update_signature(argument_roles)

    def update_signature(self, argument_roles: Sequence[Roles] | None = None) -> None:
        types = [[value.type for value in values] for values in (self.arguments, self.results)]
        self.op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        if argument_roles is not None:
            set_attribute(self.op, "arg_attrs", argument_roles)

    def erase_unused_arguments(self, erasable: Callable[[Roles], bool]) -> None:
        roles = self.argument_roles
        for position, argument in reversed(list(enumerate(self.arguments))):
            if erasable(roles[position]) and not is_used(argument):
                self.block.erase_argument(position)
                del roles[position]
        self.update_signature(roles)


def is_function(op: ir.Operation) -> bool:
    return bool(op.name == "func.func")


def shape_in(role: Roles) -> Shape:
    """Of a planned entry point's input or output."""
    return tuple(parse(each) if isinstance(each, str) else each for each in role[SHAPE])


def bytes_in(role: Roles) -> Extent:
    return math.prod(shape_in(role)) * np.dtype(role[DTYPE]).itemsize


def typical_bytes(argument: ir.Value, role: Roles) -> int:
    """Of an argument of a planned entry point, with each open extent at its typical size."""
    if ARENA in role:
        return hint(parse(role[ARENA][-1]))
    return max(0, hint(bytes_in(role))) if SHAPE in role else int(argument.type.shape[0])


def input_symbols(main: Function) -> list[str]:
    """Of a planned @main, in the order of the table of sizes."""
    shapes = (shape_in(role) for role in main.argument_roles if INPUT in role)
    return list(dict.fromkeys(s.name for shape in shapes for n in shape for s in symbols_of(n)))


def requirements(main: Function) -> list[Requirement]:
    """Their statuses follow those of the faults that kernels find, and one for overflow follows."""
    return list(dict.fromkeys(filter(None, map(Requirement.of, main.graph_operations))))


def functions(module: ir.Module) -> dict[str, Function]:
    """The functions that have a body, by name."""
    defined = (op for op in operations(module.body) if op.name == "func.func")
    listed = [Function(op) for op in defined if len(op.regions[0].blocks)]
    return {function.name: function for function in listed}


def entry_points(module: ir.Module) -> list[Function]:
    """@prepare, if there is one, and @main."""
    by_name = functions(module)
    return [by_name[name] for name in (PREPARE, MAIN) if name in by_name]


def kernels(module: ir.Module) -> list[Function]:
    return [f for name, f in functions(module).items() if name not in (PREPARE, MAIN)]


def is_planned(module: ir.Module) -> bool:
    """Whether @main takes arrays of bytes, and no longer tensors."""
    return any(COPIED in role for role in functions(module)[MAIN].argument_roles[:1])


def require_planned(module: ir.Module) -> None:
    if not is_planned(module):
        raise UsageError("the model's memory was not planned. Keep the pass plan-memory.")


def call(name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type] = ()) -> ir.Operation:
    return create("func.call", operands, results, callee=ir.FlatSymbolRefAttr.get(name))


def callee(op: ir.Operation) -> str:
    return str(op.attributes["callee"].value)
