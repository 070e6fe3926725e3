"""Runs a planned module one kernel at a time, on memory that Python can look at in between."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import INT64
from stepwell.dialects.extents import Extent, bound, is_open, parse
from stepwell.dialects.ir import control, func
from stepwell.dialects.ir.func import Function, Roles
from stepwell.dialects.ir.size_rules import input_shapes, sizes_given
from stepwell.dialects.ir.sizes import Definition, Requirement
from stepwell.pipelines.backends.runner import Blocks, zeroed_block
from stepwell.pipelines.backends.survey import Call, survey
from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array


def calls_with_memory(
    module: ir.Module, weights: Mapping[str, Array], feeds: Mapping[str, Array]
) -> Iterator[tuple[Call, Blocks]]:
    """Those of @prepare, then those of @main. The caller runs each before it takes the next.

    Each call comes as often as it runs, with that time's offsets and sizes.
    """
    entries = func.entry_points(module)
    blob = zeroed_block(entries[-1].arguments[0].type.shape[0])
    for copied in entries[-1].argument_roles[0][func.COPIED]:
        blob[copied["offset"] :][: copied["size"]] = _bytes_of(weights[copied["name"]])
    for entry in entries:
        run = _Run(entry, blob, weights, feeds)
        calls = dict(zip(entry.calls, survey(module, entry.name), strict=True))
        for op, counters in control.executed_operations(entry.block, run.holds, run.number):
            if op in calls:
                yield run.placed(calls[op], op, counters), run.blocks
            elif requirement := Requirement.of(op):
                run.check(requirement)
            elif definition := Definition.of(op):
                run.define(definition, counters)


class _Run:
    """What a compiled entry point does between its kernels."""

    def __init__(
        self, entry: Function, blob: Array, weights: Mapping[str, Array], feeds: Mapping[str, Array]
    ) -> None:
        shapes = {name: array.shape for name, array in feeds.items()}
        self._sizes = sizes_given(input_shapes(entry), shapes)
        self._arguments = list(zip(entry.arguments, entry.argument_roles, strict=True))
        self.blocks = [blob, *(zeroed_block(self._size(*pair)) for pair in self._arguments[1:])]
        self._stages = list(map(parse, entry.argument_roles[-1].get(func.ARENA, ())))
        for block, role in zip(self.blocks, entry.argument_roles, strict=True):
            if func.INPUT in role:
                block[:] = _bytes_of(feeds[role[func.INPUT]])
            elif func.WEIGHT in role:
                block[:] = _bytes_of(weights[role[func.WEIGHT]])

    def number(self, extent: Extent) -> int:
        return int(bound(extent, self._sizes))

    def holds(self, op: ir.Operation, counters: control.Counters) -> bool:
        return bool(self._memory(control.flag_of(op), counters)[0])

    def placed(self, call: Call, op: ir.Operation, counters: control.Counters) -> Call:
        pairs = zip(call.operands, op.operands, strict=False)
        moved = (replace(operand, offset=self._offset(view, counters)) for operand, view in pairs)
        return replace(call, operands=tuple(moved)).at(self._sizes)

    def check(self, requirement: Requirement) -> None:
        if self.number(requirement.condition.margin) < 0:
            raise InputError(f"{requirement.fault}.")

    def define(self, definition: Definition, counters: control.Counters) -> None:
        if (value := definition.formula) is None:
            value = self._memory(definition.source, counters)[: INT64.itemsize].view(INT64)[0]
        self._sizes[definition.name] = self.number(value)
        if definition.symbol in self._stages:
            self._grow(len(self.blocks) - 1, self.number(definition.symbol))
            for place, pair in enumerate(self._arguments[:-1]):
                self._grow(place, self._size(*pair))

    def _size(self, argument: ir.Value, role: Roles) -> int:
        """0 while it is unknown."""
        if argument.type.has_static_shape:
            return int(argument.type.shape[0])
        size = bound(func.bytes_in(role), self._sizes) if func.SHAPE in role else 0
        return 0 if is_open(size) or func.IN_ARENA in role else max(0, size)

    def _grow(self, place: int, size: int) -> None:
        if size > (old := self.blocks[place]).size:
            self.blocks[place] = zeroed_block(size)
            self.blocks[place][: old.size] = old

    def _offset(self, view: ir.Value, counters: control.Counters) -> int:
        return control.value_at(control.read_view(view)[1].map_extents(self.number), counters)

    def _memory(self, view: ir.Value, counters: control.Counters) -> Array:
        place: int = control.read_view(view)[0].arg_number
        return self.blocks[place][self._offset(view, counters) :]


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
