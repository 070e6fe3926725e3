"""Kernels on buffers: each takes a flat memref for every place that it reads or writes."""

from collections.abc import Callable, Hashable, Sequence

from mlir import ir

from stepwell.dialects import func, memref
from stepwell.dialects.builtin import clone
from stepwell.dialects.func import Function
from stepwell.dialects.linalg import compute
from stepwell.dialects.tensor import Pad, Tensor, fill_op
from stepwell.passes.graph.outlining import KernelTable, kind_of
from stepwell.passes.graph.placement import Place, Step


class BufferKernels:
    """Makes the kernel for each step, specialised to the strides of its places."""

    def __init__(self, table: KernelTable) -> None:
        self._table = table
        self._names: dict[Hashable, str] = {}

    def for_step(self, step: Step) -> str:
        if step.op.name == "func.call":
            callee = self._table.by_name[func.callee(step.op)]
            kind = kind_of(callee.name)
            return self._make(step, kind, callee.name, lambda flats: _call(callee, step, flats))
        if not step.reads and (pad := Pad.of(step.op)):
            key = pad.low, pad.high, pad.fill
            return self._make(step, "halo", key, lambda flats: _halo(pad, step.writes[0], *flats))
        return self._make(step, "copy", None, lambda flats: _copy(step, flats))

    def _make(
        self, step: Step, kind: str, detail: Hashable, fill: Callable[[list[ir.Value]], None]
    ) -> str:
        key = kind, detail, *((place.layout, place.dtype) for place in step.places)
        if key not in self._names:
            types = [memref.flat_type(place.layout.span, place.dtype) for place in step.places]
            function = self._table.new_function(types)
            with ir.InsertionPoint(function.block), step.op.location:
                fill(function.arguments)
            function.finish()
            self._names[key] = self._table.intern(function, kind)
        return self._names[key]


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
