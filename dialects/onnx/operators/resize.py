"""Resize and Upsample, as gathers through tables of source pixels and weights."""

from collections.abc import Sequence

import numpy as np

from stepwell.dialects.builtin import FLOAT64
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Subscript, Tensor, empty
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common.sampling import NEAREST_MODES, TRANSFORMS, ResizedAxis
from stepwell.dialects.scalar import Const, Expr, apply, at_least, at_most, select
from stepwell.runtime.memory import Array


@converts("Resize", "Upsample")
def resize(node: Node) -> Tensor:
    image = node.input()
    axes = _resized_axes(node, image)
    shape = [axis.output_size for axis in axes]
    if 0 in shape:
        return empty(shape, image.dtype)
    if not image.size:
        node.invalid(f"shape {list(image.shape)} cannot be resized to {shape}")
    node.require_small_table(max([0, *shape, *image.shape]))  # each axis has a row per pixel
    mode = node.choice("mode", ["nearest", "linear", "cubic", "bilinear"])
    sampled = _nearest(node, image, axes) if mode == "nearest" else _blend(node, image, axes)
    return _extrapolate(node, sampled, axes)


def _resized_axes(node: Node, image: Tensor) -> list[ResizedAxis]:
    """One entry for each axis of the image, resized or not."""
    early = node.opset < 11
    transform = "asymmetric" if early else node.choice("coordinate_transformation_mode", TRANSFORMS)
    chosen = node.axes(node.attribute("axes") or range(image.rank), image.rank)
    extents = [image.shape[axis] for axis in chosen]
    scales = _listed(node, "scales", 1 if early else 2, len(chosen)) or node.attribute("scales")
    sizes = _listed(node, "sizes", 3, len(chosen))
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(chosen):
        node.invalid(f"exactly one of scales and sizes must be given, with {len(chosen)} values")
    if min(sizes, default=0) < 0 or not all(0 < scale < 2**31 for scale in scales or ()):
        node.invalid(f"{scales or sizes} are not valid scales or sizes")
    sizes, scales = _fit(node, extents, sizes) if sizes else (_scaled(extents, scales), scales)
    crop = _listed(node, "roi", 1, 2 * len(chosen)) if transform == "tf_crop_and_resize" else []
    axes = [ResizedAxis(extent, extent, "asymmetric") for extent in image.shape]
    for n, axis in enumerate(chosen):
        region = (crop[n], crop[len(chosen) + n]) if crop else (0.0, 1.0)
        axes[axis] = ResizedAxis(extents[n], int(sizes[n]), transform, scales[n], region)
    return axes


def _listed(node: Node, name: str, position: int, count: int) -> list[float]:
    """An operand's values. Opset 11 marks an absent operand by making it empty."""
    array = node.constant(position)
    values: list[float] = [] if array is None else array.ravel().tolist()
    if values and (len(values) != count or not np.isfinite(values).all()):
        node.invalid(f"{name} must have {count} finite values, not {values}")
    return values


def _scaled(extents: Sequence[int], scales: Sequence[float]) -> list[float]:
    # In float32, as exporters compute it: 10 * 0.7 is then 7, not 6.99999988.
    return [int(np.float32(n) * np.float32(s)) for n, s in zip(extents, scales, strict=True)]


def _fit(
    node: Node, extents: Sequence[int], sizes: list[float]
) -> tuple[list[float], Sequence[float | None]]:
    policy = node.choice("keep_aspect_ratio_policy", ["stretch", "not_larger", "not_smaller"])
    if policy == "stretch" or 0 in extents:
        return sizes, [None] * len(sizes)
    ratios = [size / extent for size, extent in zip(sizes, extents, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [int(scale * extent + 0.5) for extent in extents], [scale] * len(sizes)


def _nearest(node: Node, image: Tensor, axes: Sequence[ResizedAxis]) -> Tensor:
    tables: dict[int, Tensor] = {}
    for number, axis in enumerate(axes):
        if node.opset < 11:  # the text is silent; this is what the opset's own tests expect
            rounding = "ceil" if axis.output_size < axis.size else "floor"
        else:
            rounding = node.choice("nearest_mode", NEAREST_MODES)
        sources = axis.nearest_sources(rounding)
        if not np.array_equal(sources, np.arange(axis.size)):
            tables[number] = node.table(sources)

    def element(at: Point) -> Expr:
        return image[[tables[n][index] if n in tables else index for n, index in enumerate(at)]]

    return compute([axis.output_size for axis in axes], element) if tables else image


def _blend(node: Node, image: Tensor, axes: Sequence[ResizedAxis]) -> Tensor:
    """Linear and cubic filters are separable, so the axes are resized one after another."""
    exact = image.dtype.kind == "f"
    result = image if exact else node.map(lambda x: cast(x, FLOAT64), image)
    cubic = node.attribute("cubic_coeff_a", -0.75) if node.attribute("mode") == "cubic" else None
    antialias, inside_only = (bool(node.attribute(n)) for n in ("antialias", "exclude_outside"))
    for number, axis in reversed(list(enumerate(axes))):
        if not np.array_equal(axis.coordinates(), np.arange(axis.size)):
            node.require_small_table(int(2 * axis.stretch(antialias) * axis.output_size))
            result = _filter_axis(node, result, number, *axis.taps(cubic, antialias, inside_only))
    if exact:
        return result
    limits = np.iinfo(image.dtype)

    def rounded(x: Expr) -> Expr:
        bounded = at_most(at_least(apply("math.roundeven", x), limits.min), limits.max)
        return cast(bounded, image.dtype)

    return node.map(rounded, result)


def _filter_axis(node: Node, image: Tensor, axis: int, sources: Array, weights: Array) -> Tensor:
    source_table, weight_table = node.table(sources), node.table(weights.astype(image.dtype))

    def term(at: Point, tap: Point) -> Expr:
        subscripts: list[Subscript] = list(at)
        subscripts[axis] = source_table[at[axis], *tap]
        return image[subscripts] * weight_table[at[axis], *tap]

    shape = (*image.shape[:axis], len(sources), *image.shape[axis + 1 :])
    return reduce("add", shape, sources.shape[1:], term)


def _extrapolate(node: Node, sampled: Tensor, axes: Sequence[ResizedAxis]) -> Tensor:
    fill = Const(node.attribute("extrapolation_value", 0.0), sampled.dtype)
    for number, axis in enumerate(axes):
        if (outside := axis.outside()).any():
            mask = node.table(outside.reshape(-1, *[1] * (len(axes) - number - 1)))
            sampled = node.map(lambda x, beyond: select(beyond, fill, x), sampled, mask)
    return sampled
