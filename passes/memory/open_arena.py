"""Lays out an arena whose sizes are open. The order is planned here, and a run works out offsets.

A run goes in stages, and each but the first begins with a size that a kernel has computed. A stage
checks what it can, then works out its offsets, and only then calls kernels.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from mlir import ir

from stepwell.dialects.extents import (
    Extent,
    Symbol,
    hint,
    is_open,
    most,
    provably,
    symbol,
    symbols_of,
)
from stepwell.passes.memory.arena import Allocation, assign_offsets
from stepwell.passes.memory.plan import Binding, Check, Control, Instructions, Place, Step
from stepwell.runtime.memory import round_up


@dataclass(eq=False)
class _Slot:
    """Buffers that are never live together. It is as large as the largest, in the call at hand."""

    offset: Extent | None = None
    sizes: list[Extent] = field(default_factory=list)
    steps: set[int] = field(default_factory=set)

    def holds(self, size: Extent) -> bool:
        likely = (each for each in self.sizes if symbols_of(size) <= symbols_of(each))
        return any(hint(size) <= hint(each) and provably(size <= each) for each in likely)


class OpenArena:
    """Buffers of fixed size come first, and then the slots of each stage."""

    def __init__(
        self, instructions: Instructions, allocations: Sequence[Allocation], alignment: int
    ) -> None:
        self.instructions: list[Step] = []
        self.sizes: list[Extent] = []
        """A symbol for each stage. Those of loops' bodies come first."""
        self._alignment, self._slots, self._numbers = alignment, list[_Slot](), itertools.count()
        self._end = assign_offsets((a for a in allocations if not is_open(a.size)), alignment)
        self._waiting = [each for each in allocations if is_open(each.size)]
        self.instructions = self._in_stages(instructions, is_body=False)

    def _in_stages(self, instructions: Instructions, is_body: bool) -> list[Step]:
        """A body's first stage is a part of the stage around it."""
        self.instructions, stages = [], _stages(instructions)
        for number, (sizing, work) in enumerate(stages):
            self.instructions += sizing
            if number or not is_body:
                is_last = not is_body and work is stages[-1][1]
                self._place(self._due(self._waiting if is_last else _allocations(work), work))
                self.sizes.insert(
                    0 if is_body else len(self.sizes), self._named(self._end, "arena")
                )
            listed = self.instructions
            self.instructions = listed + list(map(self._with_own_stages, work))
        return self.instructions

    def _due(self, used: Iterable[Allocation], work: Instructions) -> list[Allocation]:
        """Takes those that no body of `work` sizes from the ones that are waiting."""
        inner = {each for step in work if isinstance(step, Control) for each in _defined(step)}
        due = {each for each in used if inner.isdisjoint(symbols_of(each.size))}
        waiting, self._waiting = self._waiting, [a for a in self._waiting if a not in due]
        return [each for each in waiting if each in due]

    def _with_own_stages(self, step: Step) -> Step:
        """What a loop's body sizes lies past the slots around it, anew in each iteration."""
        if not isinstance(step, Control) or not any(_defined(step)):
            return step
        end, slots, bodies = self._end, self._slots, []
        for body in step.bodies:
            self._slots = []
            bodies.append(self._in_stages(body, is_body=True))
            self._end, self._slots = end, slots
        return replace(step, bodies=tuple(bodies))

    def _place(self, allocations: Iterable[Allocation]) -> None:
        """The slots of earlier stages keep their sizes, since kernels may have filled them."""
        by_size = sorted(allocations, key=lambda each: -hint(each.size))
        homes = [(allocation, self._home(allocation)) for allocation in by_size]
        for slot in (each for each in self._slots if each.offset is None):
            self._lay(slot)
        for allocation, slot in homes:
            assert slot.offset is not None
            allocation.offset = slot.offset

    def _lay(self, slot: _Slot) -> None:
        slot.offset = self._named(self._end, "slot")
        self._end = slot.offset + round_up(most(0, *slot.sizes), self._alignment)

    def _home(self, allocation: Allocation) -> _Slot:
        free = [slot for slot in reversed(self._slots) if slot.steps.isdisjoint(allocation.steps)]
        if (slot := next((each for each in free if each.holds(allocation.size)), None)) is None:
            if (slot := next((each for each in free if each.offset is None), None)) is None:
                self._slots.append(slot := _Slot())
            slot.sizes.append(allocation.size)
        slot.steps.update(allocation.steps)
        return slot

    def _named(self, offset: Extent, kind: str) -> Extent:
        """So that no formula holds all those before it. No model's symbol begins with `_`."""
        name = symbol(f"_{kind}{next(self._numbers)}", max(0, hint(offset)))
        self.instructions.append(Binding(ir.Location.unknown(), name, offset))
        return name


def _stages(instructions: Instructions) -> list[tuple[list[Step], list[Step]]]:
    """Each one's checks and definitions, which move to the first stage that can make them, and
    the rest of it.
    """
    stages: list[tuple[list[Step], list[Step]]] = [([], [])]
    stage_of: dict[str, int] = {}
    for step in instructions:
        if not isinstance(step, Check | Binding):
            stages[-1][1].append(step)
            continue
        needs = step.requirement.condition.margin if isinstance(step, Check) else step.value
        if isinstance(needs, Place):
            stages[-1][1].append(step)
            stages.append(([], []))
            number = len(stages) - 1
        else:
            number = max((stage_of.get(each.name, 0) for each in symbols_of(needs)), default=0)
            stages[number][0].append(step)
        if isinstance(step, Binding):
            stage_of[repr(step.symbol)] = number
    return stages


def _defined(control: Control) -> Iterator[Symbol]:
    for step in itertools.chain(*control.bodies):
        if isinstance(step, Binding):
            yield from symbols_of(step.symbol)
        elif isinstance(step, Control):
            yield from _defined(step)


def _allocations(instructions: Instructions) -> Iterator[Allocation]:
    for step in instructions:
        if isinstance(step, Control):
            yield from [step.flag.allocation] if step.flag else []
            for body in step.bodies:
                yield from _allocations(body)
        else:
            yield from (place.allocation for place in step.places)
