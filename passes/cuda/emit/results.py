"""The last step of every emitter: the fused formula, and the stores."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.scalar import Expr
from stepwell.dialects.targets.device import PIECE_BYTES
from stepwell.passes.nests.evaluator import Evaluator, Lanes
from stepwell.passes.nests.nest import Nest, Reduced

_WIDEST = 8
Given = dict[Expr, ir.Value]


@dataclass(frozen=True)
class Slot:
    """A vector of results. It is stored if its conditions hold, but is in range even if not."""

    lanes: Lanes
    total: ir.Value | None = None
    conditions: Sequence[ir.Value | bool] = ()


def result_width(nest: Nest, loop: int) -> int:
    """The widest vector along `loop` that one aligned access stores, and that no guard cuts."""
    sizes = [each.dtype.itemsize for each in (nest.output, *nest.term_accesses)]
    width = min(_WIDEST, PIECE_BYTES // min(sizes))
    while width > 1 and not _fits(nest, loop, width):
        width //= 2
    return width


def _fits(nest: Nest, loop: int, width: int) -> bool:
    across = [guard for guard in nest.guards if loop in guard.index.loops]
    whole = all(g.index.is_aligned(loop, width) and g.extent % width == 0 for g in across)
    return whole and nest.extents[loop] % width == 0 and nest.output.is_aligned(loop, width)


def store_results(evaluator: Evaluator, nest: Nest, slots: Sequence[Slot]) -> None:
    """Every load comes before the first store, so that they are all in flight together."""
    builder, total_dtype = evaluator.builder, nest.term.dtype if nest.term else FLOAT32

    def result(slot: Slot) -> ir.Value:
        given: Given = {} if slot.total is None else {Reduced(total_dtype): slot.total}
        return evaluator.evaluate(nest.result, slot.lanes, given)

    def store(slot: Slot, value: ir.Value | None) -> None:
        real = [builder.within(g.index.substitute(slot.lanes.point), g.extent) for g in nest.guards]
        builder.if_(
            [*slot.conditions, *real],
            lambda: evaluator.store(value or result(slot), nest.output, slot.lanes),
        )

    # Beyond a guard, the formula's own operands would be out of range.
    early = [None if nest.guards else result(slot) for slot in slots]
    for slot, value in zip(slots, early, strict=True):
        store(slot, value)
