"""The emitter for attention: an online softmax over blocks of keys, in one of two forms."""

import math

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.extents import least
from stepwell.dialects.ir.affine import Affine, ceil_div, delinearize
from stepwell.dialects.targets.machine import Machine
from stepwell.passes.cpu.emit.attention_rows import RowBlock
from stepwell.passes.cpu.emit.attention_steps import FewRows
from stepwell.passes.cpu.schedules import AttentionSchedule
from stepwell.passes.nests.attention_reader import AttentionKernel
from stepwell.passes.nests.evaluator import Evaluator


def emit_attention(
    evaluator: Evaluator, kernel: AttentionKernel, schedule: AttentionSchedule, machine: Machine
) -> None:
    """A last block of rows that would overhang is moved back to overlap its neighbour."""
    builder, rows, size, outer = evaluator.builder, kernel.rows, schedule.rows, kernel.outer
    given = evaluator, kernel, schedule, machine.lanes(FLOAT32)
    few, many = FewRows(*given), RowBlock(*given)
    groups = [*outer[:-1], *(heads // kernel.group for heads in outer[-1:])]
    blocks, has_blocks = [*outer, ceil_div(rows, size)], least(1, rows // size)

    def group(number: Affine) -> None:
        place = delinearize(number, groups)
        few.emit([*place[:-1], *(index * kernel.group for index in place[-1:])])

    def block(number: Affine) -> None:
        *place, index = delinearize(number, blocks)
        many.emit(place, builder.at_most(index * size, rows - size))

    def item(number: Affine) -> None:
        is_few = builder.within(Affine.of(rows), size)
        builder.if_([is_few], lambda: group(number), lambda: block(number))

    items = has_blocks * math.prod(blocks) + (least(1, rows) - has_blocks) * math.prod(groups)
    builder.for_(items, item, schedule.parallel)
