"""Lays a contraction's constant operand out in the order of its kernel's loops."""

from collections.abc import Sequence

from stepwell.dialects.extents import most
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.layout import Strided
from stepwell.dialects.ir.tensor import Load, Pad, Tensor
from stepwell.dialects.linalg import Generic, Point, compute
from stepwell.dialects.scalar import Const, Expr, indices_of
from stepwell.passes.nests.loop_space import LoopSpace
from stepwell.passes.nests.nest import Buffer, Nest, Reduced, with_accesses


def contiguous_buffer(tensor: Tensor) -> Buffer:
    return Buffer(tensor.value, Strided.contiguous(tensor.shape), tensor.dtype)


def planned_nest(generic: Generic) -> tuple[LoopSpace, Nest]:
    """The loops that a reduction's kernel will have, and its nest on contiguous buffers."""
    space = LoopSpace.of(generic.shape, generic.window).split_divisions(indices_of(generic.body))
    buffers = {load.tensor: contiguous_buffer(load.tensor) for load in generic.loads}
    result = Buffer(None, Strided.contiguous(generic.shape), generic.body.dtype)
    output, term = result.at(*affine.loops(generic.rank)), with_accesses(generic.body, buffers)
    return space, Nest.over(space, output, Reduced(result.dtype), term, generic.reduction)


def loops_among(weights: Load, space: LoopSpace, loops: Sequence[int]) -> list[int]:
    """Those of `loops` that `weights` depend on."""
    used = {loop for index in weights.map or () for loop in space.express(index).loops}
    return [loop for loop in loops if loop in used]


def repacked(weights: Load, generic: Generic, space: LoopSpace, order: Sequence[int]) -> Expr:
    """The same element, from a copy of the weights that has an axis for each loop of `order`."""
    indices = [space.express(index) for index in weights.map or ()]
    source = _covering(weights.tensor, indices, space)

    def element(at: Point) -> Expr:
        by_loop = dict(zip(order, at, strict=True))
        point = [by_loop.get(loop, Affine()) for loop in range(len(space.extents))]
        return source[[index.substitute(point) for index in indices]]

    packed = compute([space.extents[loop] for loop in order], element)
    return packed[[space.definitions[loop].simplify(generic.extents) for loop in order]]


def _covering(weights: Tensor, indices: list[Affine], space: LoopSpace) -> Tensor:
    """The weights, with zeros as far as the loops reach once they are rounded up."""
    reach = [index.bounds(space.extents)[1] + 1 for index in indices]
    high = tuple(most(0, end - extent) for end, extent in zip(reach, weights.shape, strict=True))
    return Pad(weights, (0,) * weights.rank, high, Const(0, weights.dtype)).build()
