"""Runs a planned module one kernel at a time, on memory that Python can look at in between."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from mlir import ir

from stepwell.dialects.ir import control, func
from stepwell.dialects.ir.func import Function
from stepwell.pipelines.backends.runner import Blocks, zeroed_block
from stepwell.pipelines.backends.survey import Call, survey
from stepwell.runtime.memory import Array


def calls_with_memory(
    module: ir.Module, weights: Mapping[str, Array], feeds: Mapping[str, Array]
) -> Iterator[tuple[Call, Blocks]]:
    """Those of @prepare, then those of @main. The caller runs each before it takes the next."""
    entries = func.entry_points(module)
    blob = zeroed_block(entries[-1].arguments[0].type.shape[0])
    for copied in entries[-1].argument_roles[0][func.COPIED]:
        blob[copied["offset"] :][: copied["size"]] = _bytes_of(weights[copied["name"]])
    for entry in entries:
        blocks = [blob, *(zeroed_block(value.type.shape[0]) for value in entry.arguments[1:])]
        for block, role in zip(blocks, entry.argument_roles, strict=True):
            if func.INPUT in role:
                block[:] = _bytes_of(feeds[role[func.INPUT]])
            elif func.WEIGHT in role:
                block[:] = _bytes_of(weights[role[func.WEIGHT]])
        for call in _executed(module, entry, blocks):
            yield call, blocks


def _executed(module: ir.Module, entry: Function, blocks: Blocks) -> Iterator[Call]:
    """Each call as often as it runs, with that time's offsets. Conditions are read in `blocks`."""

    def offset(view: ir.Value, counters: control.Counters) -> int:
        return control.value_at(control.read_view(view)[1], counters)

    def holds(op: ir.Operation, counters: control.Counters) -> bool:
        flag = control.flag_of(op)
        return bool(blocks[control.read_view(flag)[0].arg_number][offset(flag, counters)])

    calls = dict(zip(entry.calls, survey(module, entry.name), strict=True))
    for op, counters in control.executed_calls(entry.block, holds):
        pairs = zip(calls[op].operands, op.operands, strict=True)
        moved = (replace(operand, offset=offset(view, counters)) for operand, view in pairs)
        yield replace(calls[op], operands=tuple(moved))


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
