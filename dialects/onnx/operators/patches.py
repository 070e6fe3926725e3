"""Col2Im, which adds overlapping patches back into an image."""

import math

import numpy as np

from stepwell.dialects.builtin import BOOL
from stepwell.dialects.ir.affine import ceil_div
from stepwell.dialects.ir.layout import row_major_strides
from stepwell.dialects.ir.tensor import Tensor, empty, reshape
from stepwell.dialects.linalg import Point, reduce
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common import windows
from stepwell.dialects.scalar import Expr, at_least, select
from stepwell.dialects.views.window import WindowAxis
from stepwell.runtime.memory import Array


@converts("Col2Im")
def col2im(node: Node) -> Tensor:
    """Each pixel gathers from the patches that cover it, so there is nothing to scatter."""
    source = node.input()
    sizes, kernel = node.integers("image_shape", 1) or [], node.integers("block_shape", 2) or []
    if source.rank != 3 or min(sizes, default=0) < 1:
        node.invalid(f"shape {list(source.shape)} cannot be folded into an image of {sizes}")
    axes = windows.sliding_axes(node, empty((0, 0, *sizes), source.dtype), kernel)
    batch, depth, patches = source.shape
    taps, places = math.prod(kernel), windows.output_sizes(axes)
    if depth % taps or patches != math.prod(places):
        node.invalid(f"shape {list(source.shape)} does not hold {list(places)} blocks of {kernel}")
    flat = reshape(source, (batch, depth // taps, taps * patches))
    strides = row_major_strides((*kernel, *places))
    node.require_small_table(max(axis.taps * max(axis.size, axis.output_size) for axis in axes))
    tables = [
        node.table(_covering(axis, strides[n], strides[len(axes) + n], absent=-flat.shape[2]))
        for n, axis in enumerate(axes)
    ]

    def term(at: Point, window: Point) -> Expr:
        first, *rest = (table[window[n], at[2 + n]] for n, table in enumerate(tables))
        offset = sum(rest, first)
        return select(offset >= 0, flat[*at[:2], at_least(offset, 0)], 0)

    kind = "max" if source.dtype == BOOL else "add"
    return reduce(kind, (*flat.shape[:2], *sizes), [table.shape[0] for table in tables], term)


def _covering(axis: WindowAxis, tap_stride: int, patch_stride: int, absent: int) -> Array:
    """A column for each pixel, with the offsets of the taps that fall on it."""
    # Taps that fall on one pixel are this many apart.
    period = axis.stride // math.gcd(axis.stride, axis.dilation)
    table = np.full((ceil_div(axis.taps, period), axis.size), absent, np.int64)
    taps, patches = np.indices((axis.taps, axis.output_size))
    pixels = patches * axis.stride + taps * axis.dilation - axis.pad_before
    real = (pixels >= 0) & (pixels < axis.size)
    table[taps[real] // period, pixels[real]] = (taps * tap_stride + patches * patch_stride)[real]
    return table
