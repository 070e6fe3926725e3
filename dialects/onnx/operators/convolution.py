"""Conv and ConvTranspose, of any rank."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stepwell.dialects.extents import Truth, all_of, equal, most
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.tensor import Spread, Tensor
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common import windows
from stepwell.dialects.scalar import Const, Expr
from stepwell.dialects.views.window import WindowAxis


@converts("Conv")
def conv(node: Node) -> Tensor:
    image, filters, groups = _operands(node)
    _require_suited(node, equal(image.shape[1], filters.shape[1] * groups))
    axes = windows.sliding_axes(node, image, filters.shape[2:])
    source = windows.padded(image, axes, Const(0, image.dtype))
    sizes = windows.output_sizes(axes)
    return _convolve(node, source, filters, sizes, lambda at, t: windows.positions(axes, at, t))


@converts("ConvTranspose")
def conv_transpose(node: Node) -> Tensor:
    """By definition: a Conv with mirrored filters, over the input with zeros between its pixels."""
    image, filters, groups = _operands(node)
    _require_suited(node, equal(image.shape[1], filters.shape[0]))
    axes, sizes = _transposed_axes(node, image, filters.shape[2:])
    # Padding crops the output. Where it exceeds the border of zeros, windows start further in.
    starts = [most(0, axis.span - 1 - axis.pad_before) for axis in axes]
    skips = [most(0, axis.pad_before - axis.span + 1) for axis in axes]
    extents = [
        most(skip + size + axis.span - 1, start + (axis.size - 1) * axis.stride + 1)
        for axis, size, start, skip in zip(axes, sizes, starts, skips, strict=True)
    ]
    steps = (1, 1, *(axis.stride for axis in axes))
    source = Spread(image, (0, 0, *starts), (*image.shape[:2], *extents), steps).build()
    unstrided = [replace(axis, stride=1) for axis in axes]

    def positions(at: Point, taps: Point) -> list[Affine]:
        return [p + s for p, s in zip(windows.positions(unstrided, at, taps), skips, strict=True)]

    return _convolve(node, source, _as_conv_filters(filters, groups), sizes, positions)


def _operands(node: Node) -> tuple[Tensor, Tensor, int]:
    image, filters = node.input(0, least_rank=3), node.input(1, least_rank=3)
    groups = node.attribute("group", 1)
    _require_suited(node, groups >= 1 and filters.rank == image.rank)
    _require_suited(node, equal(filters.shape[0] % groups, 0))
    return image, with_declared_kernel(node, filters), groups


def with_declared_kernel(node: Node, filters: Tensor) -> Tensor:
    kernel = node.attribute("kernel_shape") or filters.shape[2:]
    problem = f"kernel_shape {kernel} differs from the filters' {list(filters.shape)}"
    return node.shaped(filters, (*filters.shape[:2], *kernel), problem)


def with_bias(node: Node, result: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return result
    problem = f"the bias has shape {list(bias.shape)}, but there are {result.shape[1]} filters"
    values = node.shaped(bias, result.shape[1:2], problem)
    return compute(result.shape, lambda at: result[at] + values[at[1]])


def _require_suited(node: Node, condition: Truth) -> None:
    node.require(
        condition,
        f"an input of shape {list(node.input(0).shape)} does not suit filters of shape "
        f"{list(node.input(1).shape)} in {node.attribute('group', 1)} group(s)",
    )


def _convolve(
    node: Node,
    source: Tensor,
    filters: Tensor,
    sizes: Sequence[int],
    positions: Callable[[Point, Point], list[Affine]],
) -> Tensor:
    features, group_channels, *kernel = filters.shape
    groups = node.attribute("group", 1)

    def term(at: Point, window: Point) -> Expr:
        (batch, feature), taps, channel = at[:2], window[:-1], window[-1]
        group = feature // most(1, features // groups) if groups > 1 else Affine()
        pixel = source[batch, group * group_channels + channel, *positions(at[2:], taps)]
        return pixel * filters[feature, channel, *taps]

    result = reduce("add", (source.shape[0], features, *sizes), (*kernel, group_channels), term)
    return with_bias(node, result, node.optional(2))


def _transposed_axes(
    node: Node, image: Tensor, kernel: Sequence[int]
) -> tuple[list[WindowAxis], list[int]]:
    axes = windows.declared_axes(node, image, kernel)
    extras = windows.per_axis(node, "output_padding", len(axes), 0)
    mode, wanted = windows.auto_pad(node), node.attribute("output_shape")
    if wanted and len(wanted) not in (len(axes), image.rank):
        node.invalid(f"output_shape {wanted} must give the {len(axes)} spatial extents")
    if not wanted and mode.startswith("SAME"):
        wanted = [axis.size * axis.stride for axis in axes]
    if wanted:
        rows = zip(axes, wanted[-len(axes) :], extras, strict=True)
        axes = [axis.cropped_to(size, extra, mode == "SAME_UPPER") for axis, size, extra in rows]
    sizes = [axis.transposed_size(extra) for axis, extra in zip(axes, extras, strict=True)]
    node.require(all_of(n > 0 for n in sizes), f"the padding leaves an output of size {sizes}")
    return axes, sizes


def _as_conv_filters(filters: Tensor, groups: int) -> Tensor:
    """From ConvTranspose's [C, M / groups, taps...] to Conv's [M, C / groups, mirrored taps...]."""
    channels, group_features, *kernel = filters.shape
    group_channels, divisor = channels // groups, most(1, group_features)

    def element(at: Point) -> Expr:
        group, feature = (at[0] // divisor, at[0] % divisor) if groups > 1 else (Affine(), at[0])
        mirrored = [taps - 1 - tap for taps, tap in zip(kernel, at[2:], strict=True)]
        return filters[group * group_channels + at[1], feature, *mirrored]

    return compute((groups * group_features, group_channels, *kernel), element)
