"""GridSample and DeformConv, which read an image where another tensor says, and AffineGrid."""

import math
from collections.abc import Sequence

from stepwell.dialects.builtin import FLOAT64
from stepwell.dialects.extents import all_of, equal, is_open, most
from stepwell.dialects.ir.affine import delinearize
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.graph import expand
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common import windows
from stepwell.dialects.onnx.operators.common.delegation import convert_as
from stepwell.dialects.onnx.operators.common.interpolation import Sampler
from stepwell.dialects.onnx.operators.convolution import with_bias, with_declared_kernel
from stepwell.dialects.scalar import Expr, Index
from stepwell.dialects.views.window import WindowAxis


@converts("GridSample")
def grid_sample(node: Node) -> Tensor:
    image, grid = node.input(0, least_rank=3), node.input(1, least_rank=3)
    (batch, channels, *sizes), outputs = image.shape, grid.shape[1:-1]
    problem = f"a grid of shape {list(grid.shape)} cannot sample {list(image.shape)}"
    node.require(all_of(size > 0 for size in sizes) & (grid.rank == image.rank), problem)
    node.require_equal((grid.shape[0], grid.shape[-1]), (batch, len(sizes)), problem)
    prefix = "bi" * (node.opset < 20)
    mode = node.choice("mode", [f"{prefix}linear", "nearest", f"{prefix}cubic"]).removeprefix("bi")
    corners = bool(node.attribute("align_corners"))
    sampler = Sampler(mode, node.choice("padding_mode", ["zeros", "border", "reflection"]), corners)
    points = reshape(grid, (batch, math.prod(outputs), len(sizes)))

    def coordinates(at: Point) -> list[Expr]:
        shifted = [points[*at, n] + 1 for n in reversed(range(len(sizes)))]
        pairs = zip(shifted, sizes, strict=True)
        return [x / 2 * (size - 1) if corners else (x * size - 1) / 2 for x, size in pairs]

    exact = image.dtype.kind == "f" or mode == "nearest"
    source = image if exact else node.map(lambda x: cast(x, FLOAT64), image)
    sampled = sampler.sample(source, points.shape[1], coordinates)
    result = sampled if exact else node.map(lambda x: cast(x, image.dtype), sampled)
    return reshape(result, (batch, channels, *outputs))


@converts("AffineGrid")
def affine_grid(node: Node) -> Tensor:
    """ONNX's function squeezes a batch of 1 away, and so cannot take one that may be 1."""
    theta, shape = node.input(), node.extents("size", 1) or []
    if len(shape) not in (4, 5):
        node.invalid(f"size must have 4 or 5 values, not {shape}")
    batch, _, *sizes = shape
    if not is_open(*shape, *theta.shape) and (batch, len(sizes)) != (1, 2):
        return expand(node)[0]
    problem = f"theta {list(theta.shape)} does not suit size {shape}"
    node.require_equal(theta.shape, (batch, len(sizes), len(sizes) + 1), problem)
    node.require(all_of(size >= 0 for size in sizes), problem)
    spans = [most(1, size - bool(node.attribute("align_corners"))) for size in sizes]

    def element(at: Point) -> Expr:
        total = theta[at[0], at[-1], len(sizes)]
        for n, (index, size, span) in enumerate(zip(at[1:], sizes, spans, strict=False)):
            position = cast(Index(index * 2 + 1 - size), theta.dtype) / span
            total += theta[at[0], at[-1], len(sizes) - 1 - n] * position
        return total

    return compute((batch, *sizes, len(sizes)), element)


@converts("DeformConv")
def deform_conv(node: Node) -> Tensor:
    """The samples under each window become a column, and the filters multiply those columns."""
    image, filters = node.input(0, least_rank=3), with_declared_kernel(node, node.input(1, 3))
    (batch, channels, *_), (features, group_channels, *kernel) = image.shape, filters.shape
    groups = node.attribute("group", 1)
    problem = f"filters {list(filters.shape)} do not suit the input in {groups} group(s)"
    node.require(groups > 0, problem)
    node.require_equal((channels, features % groups), (groups * group_channels, 0), problem)
    axes = windows.sliding_axes(node, image, kernel)
    outputs, depth = windows.output_sizes(axes), math.prod(filters.shape[1:])
    columns = reshape(_deformed_windows(node, axes), (batch, groups, depth, math.prod(outputs)))
    rows = reshape(filters, (groups, features // groups, depth))
    result = reshape(convert_as(node, "MatMul", rows, columns), (batch, features, *outputs))
    return with_bias(node, result, node.optional(3))


def _deformed_windows(node: Node, axes: Sequence[WindowAxis]) -> Tensor:
    """In the order of batch, channel, tap and output. Each offset group is an image of its own."""
    image, offsets, mask = node.input(0), node.input(2), node.optional(4)
    (batch, channels, *sizes), groups = image.shape, node.attribute("offset_group", 1)
    kernel, outputs = [axis.taps for axis in axes], windows.output_sizes(axes)
    taps, places = math.prod(kernel), math.prod(outputs)
    problem = f"shape {list(image.shape)} cannot be sampled in {groups} offset group(s)"
    node.require(groups >= 1 and equal(channels % groups, 0), problem)
    node.require(all_of(size > 0 for size in sizes), problem)
    for name, tensor, per_tap in ("offset", offsets, len(axes)), ("mask", mask, 1):
        if tensor:
            wanted = [batch, groups * taps * per_tap, *outputs]
            problem = f"{name} must have shape {wanted}, not {list(tensor.shape)}"
            node.require_equal(tensor.shape, wanted, problem)
    images = reshape(image, (batch * groups, channels // groups, *sizes))
    moves = reshape(offsets, (batch * groups, taps, len(axes), places))

    def coordinates(at: Point) -> list[Expr]:
        tap, place = delinearize(at[1], (taps, places))
        regular = windows.positions(
            axes, (*delinearize(place, outputs),), (*delinearize(tap, kernel),)
        )
        return [
            cast(Index(position - axes[n].pad_before), moves.dtype) + moves[at[0], tap, n, place]
            for n, position in enumerate(regular)
        ]

    sampled = Sampler().sample(images, taps * places, coordinates)
    if mask is None:
        return sampled
    return node.map(Expr.__mul__, sampled, reshape(mask, (batch * groups, 1, taps * places)))
