"""Stores the constant operand of each contraction in the order in which its kernel reads it."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects import affine, winograd
from stepwell.dialects.affine import Affine
from stepwell.dialects.builtin import before, erase_unused
from stepwell.dialects.contraction import Contraction
from stepwell.dialects.layout import Strided
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.machine import Machine
from stepwell.dialects.scalar import Const, Expr, indices_of
from stepwell.dialects.tensor import Load, Pad, Tensor
from stepwell.dialects.window import ceil_div
from stepwell.passes.base import Pass
from stepwell.passes.cpu.choose_tile import choose_tile
from stepwell.passes.cpu.loop_space import LoopSpace
from stepwell.passes.cpu.nest import Buffer, Nest, Reduced, with_accesses
from stepwell.passes.cpu.schedule import RegisterTile
from stepwell.passes.graph.rewriting import (
    constant_values,
    main_function,
    reductions,
    replace_result,
)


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
            operands = [contraction.data, contraction.weights]
            fixed = [load for load in operands if load.tensor.value in constants]
            if len(fixed) == 1:
                with before(op):
                    packed = _packed(contraction, fixed[0], machine)
                    pair = [packed if load == fixed[0] else load for load in operands]
                    replace_result(op, contraction.with_operands(*pair).build())
        erase_unused(main.block)


def _packed(contraction: Contraction, weights: Load, machine: Machine) -> Expr:
    generic = contraction.generic
    space = LoopSpace.of(generic.shape, generic.window).split_divisions(indices_of(generic.body))
    nest, tile = _planned(contraction, weights, space, machine)
    used = {loop for index in weights.map or () for loop in space.express(index).loops}
    order = [loop for loop in (*nest.parallel, *space.reduced) if loop in used]
    if tile.vector_loop in used and tile.vector_loop in nest.parallel:
        whole_vectors = ceil_div(tile.columns, tile.width) * tile.width
        space = space.split(tile.vector_loop, _rounded(whole_vectors, machine.lanes(weights.dtype)))
        order.append(len(space.extents) - 1)
    indices = [space.express(index) for index in weights.map or ()]
    source = _covering(weights.tensor, indices, space)

    def element(at: Point) -> Expr:
        by_loop = dict(zip(order, at, strict=True))
        point = [by_loop.get(loop, Affine()) for loop in range(len(space.extents))]
        return source[[index.substitute(point) for index in indices]]

    packed = compute([space.extents[loop] for loop in order], element)
    return packed[[space.definitions[loop].simplify(generic.extents) for loop in order]]


def _planned(
    contraction: Contraction, weights: Load, space: LoopSpace, machine: Machine
) -> tuple[Nest, RegisterTile]:
    """The contraction alone, on contiguous buffers, and the tile that it would get."""
    generic, dtype = contraction.generic, weights.dtype
    tensors = contraction.data.tensor, contraction.weights.tensor
    buffers = {t: Buffer(t.value, Strided.contiguous(t.shape), dtype) for t in tensors}
    output = Buffer(None, Strided.contiguous(generic.shape), dtype).at(*affine.loops(generic.rank))
    term = with_accesses(generic.body, buffers)
    nest = Nest.over(space, output, Reduced(dtype), term, generic.reduction)
    return nest, choose_tile(nest, machine, repackable=[buffers[weights.tensor]])


def _rounded(panel: int, lanes: int) -> int:
    """A panel of less than a register is widened to a power of two, which loads in one piece."""
    return panel if panel >= lanes else 1 << (panel - 1).bit_length()


def _covering(weights: Tensor, indices: list[Affine], space: LoopSpace) -> Tensor:
    """The weights, with zeros as far as the last panel reaches."""
    reach = [index.bounds(space.extents)[1] + 1 for index in indices]
    high = tuple(max(0, end - extent) for end, extent in zip(reach, weights.shape, strict=True))
    return Pad(weights, (0,) * weights.rank, high, Const(0, weights.dtype)).build()
