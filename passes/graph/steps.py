"""What a planned entry point does: steps on places in memory, and control flow around them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from mlir import ir

from stepwell.dialects import control
from stepwell.dialects.affine import Affine
from stepwell.dialects.builtin import DType, Shape
from stepwell.dialects.layout import Strided
from stepwell.dialects.tensor import Pad, Tensor
from stepwell.passes.arena import Allocation


@dataclass(frozen=True)
class Place:
    """Strided elements inside an allocation, from the element numbered `start` on."""

    allocation: Allocation
    start: int
    layout: Strided
    dtype: DType
    shift: Affine = field(default_factory=Affine)
    """What the indices of the for loops around it add to `start`."""

    @staticmethod
    def fresh(tensor: Tensor) -> Place:
        allocation = Allocation(tensor.size * tensor.dtype.itemsize)
        return Place(allocation, 0, Strided.contiguous(tensor.shape), tensor.dtype)

    @property
    def byte_offset(self) -> Affine:
        return (self.shift + self.start) * self.dtype.itemsize + self.allocation.offset

    def part(self, starts: Sequence[int], shape: Shape, steps: Shape | None = None) -> Place:
        scales = steps or (1,) * len(shape)
        strides = tuple(map(math.prod, zip(self.layout.strides, scales, strict=True)))
        start = self.start + self.layout.offset(starts)
        return replace(self, start=start, layout=Strided(shape, strides))

    def row(self, row: control.Row) -> Place:
        first = self.part([0] * len(row.shape), row.shape)
        return first.shifted(control.read_index(row.index) * self.layout.strides[row.axis])

    def shifted(self, elements: Affine) -> Place:
        return replace(self, shift=self.shift + elements)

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


@dataclass(frozen=True)
class Control:
    """An if or a loop, with the byte that it tests, if any, and the steps of each of its bodies."""

    op: ir.Operation
    flag: Place | None
    bodies: tuple[Steps, ...]


Steps = Sequence[Step | Control]


def with_halos_folded(steps: Steps) -> Steps:
    """Each border is filled by the last step that wrote to its allocation, if there is one."""
    folded: list[Step | Control] = []
    last_writer: dict[Allocation, int] = {}
    for step in steps:
        if isinstance(step, Control):
            folded.append(replace(step, bodies=tuple(map(with_halos_folded, step.bodies))))
        elif step.halos and (at := last_writer.get(step.halos[0][1].allocation)) is not None:
            writer = folded[at]
            assert isinstance(writer, Step)
            folded[at] = replace(writer, halos=writer.halos + step.halos)
        else:
            last_writer |= {place.allocation: len(folded) for place in step.writes}
            folded.append(step)
    return folded


def note_lifetimes(steps: Steps, read_last: Sequence[Place]) -> list[Allocation]:
    """Tell each allocation when it is needed, and list them in the order of their first use."""
    uses: list[Sequence[Place]] = []
    loops = list(_timeline(steps, uses))
    uses.append(read_last)
    for time, places in enumerate(uses):
        for place in places:
            place.allocation.use_at(time)
    for loop in loops:
        # What is also used outside a loop must outlast every iteration.
        for allocation in {place.allocation for time in loop for place in uses[time]}:
            if allocation.first not in loop or allocation.last not in loop:
                allocation.use_at(loop[0])
                allocation.use_at(loop[-1])
    return list(dict.fromkeys(place.allocation for places in uses for place in places))


def _timeline(steps: Steps, uses: list[Sequence[Place]]) -> Iterator[range]:
    """Add each step's places to `uses`, and give the times that each loop spans, inner first."""
    for step in steps:
        if isinstance(step, Step):
            uses.append(step.places)
            continue
        start = len(uses)
        uses.append([step.flag] if step.flag else [])
        for body in step.bodies:
            yield from _timeline(body, uses)
        if step.op.name != control.IF:
            yield range(start, len(uses))
