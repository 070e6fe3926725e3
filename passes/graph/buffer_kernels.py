"""Kernels on buffers: each takes a flat memref for every place that it reads or writes."""

import math
from collections.abc import Hashable, Sequence

from mlir import ir

from stepwell.dialects import func, memref
from stepwell.dialects.builtin import clone
from stepwell.dialects.func import Function
from stepwell.dialects.linalg import compute
from stepwell.dialects.tensor import Pad, Tensor, fill_op
from stepwell.passes.graph.outlining import KernelTable, kind_of
from stepwell.passes.graph.steps import Place, Step


class BufferKernels:
    """Makes the kernel for each step, specialised to the strides of its places."""

    def __init__(self, table: KernelTable, promised_alignment: int) -> None:
        self._table, self._promised_alignment = table, promised_alignment
        self._names: dict[Hashable, str] = {}

    def for_step(self, step: Step) -> str:
        callee = self._table.by_name[func.callee(step.op)] if step.op.name == "func.call" else None
        key = (
            callee.name if callee else len(step.writes),
            *((pad.low, pad.high, pad.fill) for pad, _ in step.halos),
            *((place.layout, place.dtype, self._alignment(place)) for place in step.places),
        )
        if key not in self._names:
            kind = kind_of(callee.name) if callee else "copy" if step.writes else "halo"
            self._names[key] = self._table.intern(self._build(step, callee), kind)
        return self._names[key]

    def _alignment(self, place: Place) -> int:
        return math.gcd(place.byte_offset.common_factor, self._promised_alignment)

    def _build(self, step: Step, callee: Function | None) -> Function:
        types = [memref.flat_type(place.layout.span, place.dtype) for place in step.places]
        function, own = self._table.new_function(types), len(step.reads + step.writes)
        with ir.InsertionPoint(function.block), step.op.location:
            if callee:
                _call(callee, step, function.arguments[:own])
            elif step.writes:
                _copy(step, function.arguments[:own])
            for (pad, place), flat in zip(step.halos, function.arguments[own:], strict=True):
                _halo(pad, place, flat)
        promises = [{memref.ALIGNED: self._alignment(place)} for place in step.places]
        function.finish(argument_roles=promises if self._promised_alignment > 1 else None)
        return function


def _tensors(step: Step, flats: Sequence[ir.Value]) -> list[ir.Value]:
    return [
        memref.to_tensor(memref.with_strides(flat, place.layout), place.layout.shape, place.dtype)
        for flat, place in zip(flats, step.reads, strict=False)
    ]


def _store(step: Step, flats: Sequence[ir.Value], results: Sequence[ir.Value]) -> None:
    for result, flat, place in zip(results, flats[len(step.reads) :], step.writes, strict=True):
        memref.materialize(result, memref.with_strides(flat, place.layout))


def _call(callee: Function, step: Step, flats: Sequence[ir.Value]) -> None:
    copies = dict(zip(callee.arguments, _tensors(step, flats), strict=True))
    for op in callee.operations:
        clone(op, copies)
    _store(step, flats, [copies[result] for result in callee.results])


def _copy(step: Step, flats: Sequence[ir.Value]) -> None:
    source = Tensor.of(_tensors(step, flats)[0])
    _store(step, flats, [compute(source.shape, source.__getitem__).value])


def _halo(pad: Pad, place: Place, flat: ir.Value) -> None:
    """Fill the border as two slabs for each axis, each inside the slabs of earlier axes."""
    starts, shape = [0] * pad.source.rank, list(pad.shape)
    for axis, (low, extent, high) in enumerate(
        zip(pad.low, pad.source.shape, pad.high, strict=True)
    ):
        for starts[axis], shape[axis] in (0, low), (low + extent, high):
            if shape[axis]:
                slab = place.part(starts, tuple(shape))
                fill_op(pad.fill, memref.with_strides(flat, slab.layout, slab.start - place.start))
        starts[axis], shape[axis] = low, extent
