"""Cuts the depth of an integer contraction into the groups that one dot instruction sums."""

from dataclasses import replace

from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import ceil_div
from stepwell.dialects.ir.layout import moved_last, permuted
from stepwell.dialects.ir.tensor import Pad, Tensor
from stepwell.dialects.linalg import transpose
from stepwell.dialects.scalar import Const
from stepwell.dialects.views.contraction import Contraction
from stepwell.passes.nests.dot import Dot


def with_depth_groups(contraction: Contraction, dot: Dot) -> Contraction | None:
    """With a further, innermost loop over a group. None where that would not help.

    The weights may then be read past their end: packing pads them with zeros.
    """
    generic, (data, weights) = contraction.generic, contraction.operands
    depth, extent = len(generic.extents) - 1, generic.window[-1]
    axes = [axis for axis, index in enumerate(data.map or ()) if depth in index.loops]
    sized = zip(weights.map or (), weights.tensor.shape, strict=True)
    spans = [(index.bare_loop, size) for index, size in sized if depth in index.loops]
    if extent == 1 or len(axes) != 1 or spans != [(depth, extent)] or contraction.limits:
        return None
    if (data.map or ())[axes[0]].factor(depth) != 1:
        return None
    if data.dtype != dot.data or contraction.unsigned != (dot.unsigned, False):
        return None
    steps = ceil_div(extent, dot.group)
    order = moved_last(axes[0], data.tensor.rank)
    tensor = _lengthened(transpose(data.tensor, order), steps * dot.group - extent)
    flat = contraction.with_operands(tensor[permuted(data.indices, order)], weights)
    point = [*affine.loops(depth), affine.loop(depth) * dot.group + affine.loop(depth + 1)]
    window = (*generic.window[:-1], steps, dot.group)
    return Contraction.of(replace(flat, body=flat.body_at(point), window=window))


def _lengthened(tensor: Tensor, extra: int) -> Tensor:
    """Along the last axis. The new elements only ever meet weights of zero."""
    if extra == 0:
        return tensor
    none = (0,) * tensor.rank
    pad = Pad.of(tensor.producer) or Pad(tensor, none, none, Const(0, tensor.dtype))
    return replace(pad, high=(*pad.high[:-1], pad.high[-1] + extra)).build()
