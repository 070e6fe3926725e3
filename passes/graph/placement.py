"""Decides where each tensor of a function lives, and which copies and fills that leaves.

Reshapes and slices are views. A kernel whose result is padded, concatenated or returned writes
it straight to its final place, so those ops usually move nothing either.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects.builtin import DType, Shape
from stepwell.dialects.func import Function
from stepwell.dialects.layout import Strided
from stepwell.dialects.tensor import Concat, Pad, Reshape, Slice, Tensor, read_movement
from stepwell.passes.arena import Allocation
from stepwell.passes.graph.outlining import is_repeatable


@dataclass(frozen=True)
class Place:
    """Strided elements inside an allocation, from the element numbered `start` on."""

    allocation: Allocation
    start: int
    layout: Strided
    dtype: DType

    @staticmethod
    def fresh(tensor: Tensor) -> Place:
        allocation = Allocation(tensor.size * tensor.dtype.itemsize)
        return Place(allocation, 0, Strided.contiguous(tensor.shape), tensor.dtype)

    @property
    def byte_offset(self) -> int:
        return self.allocation.offset + self.start * self.dtype.itemsize

    def part(self, starts: Sequence[int], shape: Shape, steps: Shape | None = None) -> Place:
        scales = steps or (1,) * len(shape)
        strides = tuple(map(math.prod, zip(self.layout.strides, scales, strict=True)))
        start = self.start + self.layout.offset(starts)
        return replace(self, start=start, layout=Strided(shape, strides))

    def reshaped(self, shape: Shape) -> Place | None:
        layout = self.layout.reshaped(shape)
        return replace(self, layout=layout) if layout else None


@dataclass(frozen=True)
class Step:
    """A kernel's call, or a copy for any other op; and the pads whose borders it fills."""

    op: ir.Operation
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]
    halos: tuple[tuple[Pad, Place], ...] = ()

    @property
    def places(self) -> tuple[Place, ...]:
        return (*self.reads, *self.writes, *(place for _, place in self.halos))


def with_halos_folded(steps: Sequence[Step]) -> list[Step]:
    """Each border is filled by the last step that wrote to its allocation, if there is one."""
    folded: list[Step] = []
    last_writer: dict[Allocation, int] = {}
    for step in steps:
        writer = last_writer.get(step.halos[0][1].allocation) if step.halos else None
        if writer is None:
            last_writer |= {place.allocation: len(folded) for place in step.writes}
            folded.append(step)
        else:
            folded[writer] = replace(folded[writer], halos=folded[writer].halos + step.halos)
    return folded


class Placement:
    def __init__(
        self, function: Function, arguments: Sequence[Place], results: Sequence[Place]
    ) -> None:
        self.steps: list[Step] = []
        self._places = dict(zip(function.arguments, arguments, strict=True))
        returned = list(zip(map(Tensor.of, function.results), results, strict=True))
        ops = function.operations
        for tensor, place in returned:
            self._claim(tensor, place)
        for op in reversed(ops):
            for source, place in self._parts(op):
                self._claim(source, place)
        for op in ops:
            self._visit(op)
        for tensor, place in returned:
            self._deliver(function.terminator, tensor, place)

    def _place(self, value: ir.Value) -> Place:
        if value not in self._places:
            self._places[value] = Place.fresh(Tensor.of(value))
        return self._places[value]

    def _parts(self, op: ir.Operation) -> Iterator[tuple[Tensor, Place]]:
        """Where a pad or a concat wants each of its sources."""
        if pad := Pad.of(op):
            yield pad.source, self._place(op.result).part(pad.low, pad.source.shape)
        elif concat := Concat.of(op):
            starts = [0] * len(concat.shape)
            for source in concat.sources:
                yield source, self._place(op.result).part(starts, source.shape)
                starts[concat.axis] += source.shape[concat.axis]

    def _claim(self, tensor: Tensor, place: Place) -> None:
        """Have `tensor` written to `place`, if it is written at all and has no place yet."""
        movement = read_movement(tensor.producer)
        if isinstance(movement, Reshape):
            if unshaped := place.reshaped(movement.source.shape):
                self._claim(movement.source, unshaped)
        elif not isinstance(movement, Slice):
            self._places.setdefault(tensor.value, place)

    def _visit(self, op: ir.Operation) -> None:
        match read_movement(op):
            case Slice(source, starts, shape, steps):
                self._places[op.result] = self._place(source.value).part(starts, shape, steps)
            case Reshape(source, shape):
                self._places[op.result] = self._reshape(op, source, shape)
            case Pad() | Concat():
                for source, place in self._parts(op):
                    self._deliver(op, source, place)
                if pad := Pad.of(op):
                    self.steps.append(Step(op, (), (), ((pad, self._place(op.result)),)))
            case None if op.name == "func.call":
                reads, writes = (tuple(map(self._place, vs)) for vs in (op.operands, op.results))
                self.steps.append(Step(op, reads, writes))
            case None if not is_repeatable(op):
                raise ValueError(f"{op.name} is outside every kernel: outline it first")

    def _reshape(self, op: ir.Operation, source: Tensor, shape: Shape) -> Place:
        if view := self._place(source.value).reshaped(shape):
            return view
        packed = Place.fresh(source)
        self._deliver(op, source, packed)
        return replace(packed, layout=Strided.contiguous(shape))

    def _deliver(self, op: ir.Operation, tensor: Tensor, place: Place) -> None:
        current = self._place(tensor.value)
        if current != place and tensor.size:
            self.steps.append(Step(op, (current,), (place,)))
