"""Col2Im, which adds overlapping patches back into an image."""

import math

from stepwell.dialects.builtin import BOOL
from stepwell.dialects.extents import all_of, least, most
from stepwell.dialects.ir.affine import ceil_div
from stepwell.dialects.ir.layout import row_major_strides
from stepwell.dialects.ir.tensor import Tensor, empty, reshape
from stepwell.dialects.linalg import Point, reduce
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common import windows
from stepwell.dialects.onnx.operators.common.tables import baked
from stepwell.dialects.scalar import Expr, Index, at_least, compare, select
from stepwell.dialects.views.window import WindowAxis


@converts("Col2Im")
def col2im(node: Node) -> Tensor:
    """Each pixel gathers from the patches that cover it, so there is nothing to scatter."""
    source = node.input()
    sizes, kernel = node.extents("image_shape", 1) or [], node.extents("block_shape", 2) or []
    problem = f"shape {list(source.shape)} cannot be folded into an image of {sizes}"
    node.require(all_of(size >= 1 for size in sizes) & (source.rank == 3 and bool(sizes)), problem)
    axes = windows.sliding_axes(node, empty((0, 0, *sizes), source.dtype), kernel)
    batch, depth, patches = source.shape
    taps, places = math.prod(kernel), windows.output_sizes(axes)
    problem = f"shape {list(source.shape)} does not hold {list(places)} blocks of {kernel}"
    node.require_equal((depth % taps, patches), (0, math.prod(places)), problem)
    flat = reshape(source, (batch, depth // taps, taps * patches))
    strides = row_major_strides((*kernel, *places))
    for axis in axes:
        node.require_small_table(axis.taps * most(axis.size, axis.output_size))
    tables = [
        baked(node, _covering(axis, strides[n], strides[len(axes) + n], absent=-flat.shape[2]))
        for n, axis in enumerate(axes)
    ]

    def term(at: Point, window: Point) -> Expr:
        first, *rest = (table[window[n], at[2 + n]] for n, table in enumerate(tables))
        offset = sum(rest, first)
        return select(offset >= 0, flat[*at[:2], at_least(offset, 0)], 0)

    kind = "max" if source.dtype == BOOL else "add"
    return reduce(kind, (*flat.shape[:2], *sizes), [table.shape[0] for table in tables], term)


def _covering(axis: WindowAxis, tap_stride: int, patch_stride: int, absent: int) -> Tensor:
    """A column for each pixel, with the offsets of the taps that fall on it."""
    # Taps that fall on one pixel are this many apart.
    period = axis.stride // math.gcd(axis.stride, axis.dilation)

    def offset(at: Point, step: Point) -> Expr:
        tap = at[0] * period + step[0]
        start = Index(at[1] + axis.pad_before - tap * axis.dilation)
        patch = start / axis.stride
        falls_here = compare("eq", patch * axis.stride, start) & (Index(tap) < axis.taps)
        exists = (patch >= 0) & (patch < axis.output_size)
        return select(falls_here & exists, Index(tap) * tap_stride + patch * patch_stride, absent)

    shape = ceil_div(axis.taps, period), axis.size
    return reduce("max", shape, [least(period, axis.taps)], offset)
