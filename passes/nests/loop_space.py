"""Splits loops, so that indices with floordiv and mod become linear.

This is how groups, phases and weight panels, which the IR spells as divisions of one loop, each
become a loop of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.dialects.builtin import Shape
from stepwell.dialects.extents import is_open, provably
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine, ceil_div


@dataclass(frozen=True)
class Guard:
    """A point is real only where `0 <= index < extent`. The others come from rounding up."""

    index: Affine
    extent: int


@dataclass(frozen=True)
class LoopSpace:
    extents: Shape
    parallel: tuple[int, ...]
    reduced: tuple[int, ...]
    originals: tuple[Affine, ...]
    """Each loop of the generic, in terms of these loops."""
    definitions: tuple[Affine, ...]
    """Each of these loops, in terms of the generic's."""
    guards: tuple[Guard, ...] = ()

    @staticmethod
    def of(shape: Shape, window: Shape = ()) -> LoopSpace:
        numbers, variables = range(len(shape + window)), affine.loops(len(shape + window))
        parallel, reduced = tuple(numbers[: len(shape)]), tuple(numbers[len(shape) :])
        return LoopSpace(shape + window, parallel, reduced, variables, variables)

    def express(self, index: Affine) -> Affine:
        """An index over the generic's loops, over these."""
        values = [Affine() if n == 1 else affine.loop(i) for i, n in enumerate(self.extents)]
        return index.substitute(self.originals).substitute(values).simplify(self.extents)

    def split(self, loop: int, size: int, shift: int = 0) -> LoopSpace:
        """Make `loop + shift` into `outer * size + inner`. The inner loop is the new last one."""
        inner, extent = len(self.extents), self.extents[loop]
        values = list(affine.loops(inner))
        values[loop] = affine.loop(loop) * size + affine.loop(inner) - shift
        extents, definitions = [*self.extents, size], list(self.definitions)
        extents[loop], whole = ceil_div(extent + shift, size), definitions[loop] + shift
        definitions[loop] = whole // size
        guards = [Guard(guard.index.substitute(values), guard.extent) for guard in self.guards]
        if shift or extent % size != 0:
            guards.append(Guard(values[loop], extent))
        return LoopSpace(
            tuple(extents),
            (*self.parallel, inner),
            self.reduced,
            tuple(index.substitute(values) for index in self.originals),
            (*definitions, whole % size),
            tuple(guards),
        )

    def split_divisions(self, indices: Sequence[Affine]) -> LoopSpace:
        """Split each parallel loop that `indices` divide, by the largest divisor first."""
        candidates = [
            (division.divisor, loop, division.numerator.constant)
            for index in indices
            for division in self.express(index).divisions
            if (loop := Affine(division.numerator.terms).bare_loop) in self.parallel
            and not is_open(division.divisor, division.numerator.constant)
            and not provably(self.extents[loop] <= division.divisor)  # else no loop gets shorter
        ]
        if not candidates:
            return self
        size, loop, shift = max(candidates)
        return self.split(loop, size, shift).split_divisions(indices)
