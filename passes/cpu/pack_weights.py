"""Stores the constant operand of each contraction in the order in which its kernel reads it."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects import winograd
from stepwell.dialects.builtin import before, erase_unused
from stepwell.dialects.contraction import Contraction
from stepwell.dialects.linalg import Generic
from stepwell.dialects.machine import Machine
from stepwell.dialects.scalar import Expr
from stepwell.dialects.tensor import Load
from stepwell.dialects.window import ceil_div
from stepwell.passes.base import Pass
from stepwell.passes.cpu.choose_tile import choose_tile
from stepwell.passes.graph.rewriting import (
    constant_values,
    main_function,
    reductions,
    replace_result,
)
from stepwell.passes.nests.repacking import contiguous_buffer, loops_among, planned_nest, repacked


@dataclass(frozen=True)
class PackWeights(Pass):
    """Cut weights into panels as wide as a register tile: `w[k floordiv 64, ..., k mod 64]`.

    Only the operand's indexing map changes. The copy that packs it is left for hoisting.
    """

    name = "pack-weights"

    def apply(self, module: ir.Module) -> None:
        main, machine = main_function(module), Machine.of(module)
        constants = constant_values(main)
        for op, generic in reductions(main):
            contraction = Contraction.of(generic)
            if contraction is None or winograd.NOTE in generic.notes:
                continue
            operands = contraction.operands
            fixed = [load for load in operands if load.tensor.value in constants]
            if len(fixed) == 1:
                with before(op):
                    packed = _packed(generic, fixed[0], machine)
                    pair = [packed if load == fixed[0] else load for load in operands]
                    replace_result(op, contraction.with_operands(*pair).build())
        erase_unused(main.block)


def _packed(generic: Generic, weights: Load, machine: Machine) -> Expr:
    space, nest = planned_nest(generic)
    tile = choose_tile(nest, machine, repackable=[contiguous_buffer(weights.tensor)])
    order = loops_among(weights, space, (*nest.parallel, *space.reduced))
    if tile.vector_loop in order and tile.vector_loop in nest.parallel:
        whole_vectors = ceil_div(tile.columns, tile.width) * tile.width
        space = space.split(tile.vector_loop, _rounded(whole_vectors, machine.lanes(weights.dtype)))
        order.append(len(space.extents) - 1)
    return repacked(weights, generic, space, order)


def _rounded(panel: int, lanes: int) -> int:
    """A panel of less than a register is widened to a power of two, which loads in one piece."""
    return panel if panel >= lanes else 1 << (panel - 1).bit_length()
