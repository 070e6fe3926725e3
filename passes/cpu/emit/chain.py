"""The emitter for a chain: all its stages on one cache-sized block of rows at a time."""

from stepwell.dialects.ir.affine import Affine
from stepwell.passes.cpu.emit.tiles import NestEmitter
from stepwell.passes.cpu.schedules import ChainSchedule
from stepwell.passes.nests.chain import Chain
from stepwell.passes.nests.evaluator import Evaluator


def emit_chain(evaluator: Evaluator, chain: Chain, schedule: ChainSchedule) -> None:
    builder = evaluator.builder
    nests = chain.block_nests(schedule.block, builder.allocate)

    def one_block(number: Affine) -> None:
        first_row = chain.first_row(builder, number, schedule.block)
        for nest, stage_schedule in zip(nests, schedule.stages, strict=True):
            NestEmitter(evaluator, nest.merged(), stage_schedule, first_row).emit()

    builder.for_(chain.blocks(schedule.block), one_block, schedule.parallel)
