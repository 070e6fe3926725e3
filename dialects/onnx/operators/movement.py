"""Operators that cut, join, pad and repeat tensors."""

import itertools
from collections.abc import Sequence

import numpy as np

from stepwell.dialects.ir.affine import ceil_div
from stepwell.dialects.ir.subscripts import clamped
from stepwell.dialects.ir.tensor import Concat, Pad, Slice, Subscript, Tensor
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.scalar import Const, Expr, Index, select

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)  # ONNX Runtime goes to the axis's end, in either direction


@converts("Concat")
def concat(node: Node) -> Tensor:
    return joined(node, node.inputs, node.axis(node.attribute("axis"), node.input().rank))


def joined(node: Node, parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({(t.rank, t.shape[:axis], t.shape[axis + 1 :]) for t in parts}) > 1:
        node.invalid(f"shapes {[list(t.shape) for t in parts]} differ beside axis {axis}")
    return Concat(tuple(parts), axis).build()


@converts("Split")
def split(node: Node) -> list[Tensor]:
    source, count = node.input(), len(node.proto.output)
    axis = node.axis(node.attribute("axis", 0), source.rank)
    extent, sizes = source.shape[axis], node.integers("split", 1)
    if not sizes:
        share = ceil_div(extent, count)
        sizes = [max(0, min(share, extent - part * share)) for part in range(count)]
    if len(sizes) != count:
        node.invalid(f"{sizes} does not split an axis of {extent} into {count} parts")
    return parts_of(node, source, axis, sizes)


def parts_of(node: Node, source: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    if min(sizes, default=0) < 0 or sum(sizes) != source.shape[axis]:
        node.invalid(f"{sizes} does not split an axis of {source.shape[axis]}")
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [take(source, {axis: range(start, end)}) for start, end in bounds]


@converts("Slice")
def slice_of(node: Node) -> Tensor:
    source = node.input()
    starts, ends = node.integers("starts", 1) or [], node.integers("ends", 2) or []
    axes = node.axes(node.integers("axes", 3) or range(len(starts)), source.rank)
    steps = node.integers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        node.invalid("starts, ends, axes and steps must be of one length, and no step may be 0")
    ranges = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = source.shape[axis]
        stop = None if end in _OPEN_ENDS and not node.main.as_in_0_1_0 else end
        # Unlike Python, ONNX clamps a start before the axis to 0 for a negative step too.
        ranges[axis] = range(extent)[max(start, -extent) : stop : step]
    return take(source, ranges)


def take(source: Tensor, chosen: dict[int, range]) -> Tensor:
    """The positions that `chosen` lists along its axes, and all of each other axis."""
    ranges = [chosen.get(axis, range(extent)) for axis, extent in enumerate(source.shape)]
    starts, shape = tuple(r.start for r in ranges), tuple(map(len, ranges))
    steps = tuple(r.step if len(r) > 1 else 1 for r in ranges)
    if all(step > 0 for step in steps):
        return Slice(source, starts, shape, steps).build()
    return compute(
        shape, lambda at: source[[i * s + o for i, s, o in zip(at, steps, starts, strict=True)]]
    )


@converts("Pad")
def pad(node: Node) -> Tensor:
    source, pads = node.input(), node.integers("pads", 1) or []
    axes = node.axes(node.integers("axes", 3) or range(source.rank), source.rank)
    if len(pads) != 2 * len(axes):
        node.invalid(f"pads must have {2 * len(axes)} values, not {pads}")
    low, high = [0] * source.rank, [0] * source.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        low[axis], high[axis] = before, after
    shape = tuple(map(sum, zip(low, source.shape, high, strict=True)))
    if min(shape, default=0) < 0:
        node.invalid(f"pads {pads} remove more than shape {list(source.shape)} has")
    # Negative amounts crop, and cropping comes first.
    kept = {
        axis: range(extent)[max(0, -low[axis]) : max(0, extent + min(0, high[axis]))]
        for axis, extent in enumerate(source.shape)
    }
    core = take(source, kept)
    room = np.subtract(shape, core.shape, dtype=np.int64)
    low = np.clip(low, 0, room).astype(np.int64).tolist()
    mode = node.choice("mode", ["constant", "reflect", "edge", "wrap"])
    if mode == "constant":
        return _pad_with_value(node, core, tuple(low), tuple((room - low).tolist()))
    if not core.size and 0 not in shape:
        node.invalid(f"an empty tensor cannot be padded in mode {mode}")
    return _pad_from_itself(core, low, shape, mode)


def _pad_with_value(
    node: Node, core: Tensor, low: tuple[int, ...], high: tuple[int, ...]
) -> Tensor:
    operand = node.optional(2)
    if operand is None or not operand.size:
        return Pad(core, low, high, Const(node.attribute("value", 0), core.dtype)).build()
    if operand.size != 1:
        node.invalid(f"constant_value must be a scalar, not of shape {list(operand.shape)}")
    fill = node.element(operand)
    if isinstance(fill, Const):
        return Pad(core, low, high, fill).build()
    padded = Pad(core, low, high, Const(0, core.dtype)).build()

    def element(at: Point) -> Expr:
        value: Expr = padded[at]
        for index, start, extent in zip(map(Index, at), low, core.shape, strict=True):
            value = select((index >= start) & (index < start + extent), value, fill)
        return value

    return compute(padded.shape, element)


def _pad_from_itself(core: Tensor, low: Sequence[int], shape: Sequence[int], mode: str) -> Tensor:
    def subscript(at: Point, axis: int) -> Subscript:
        extent, index = core.shape[axis], at[axis] - low[axis]
        if shape[axis] == extent:
            return index
        if extent <= 1:
            return 0
        if mode == "wrap":
            return index % extent
        if mode == "edge":
            return clamped(Index(index), extent)
        period = 2 * extent - 2
        phase = Index(index % period)
        return select(phase < extent, phase, period - phase)

    return compute(shape, lambda at: core[[subscript(at, axis) for axis in range(core.rank)]])


@converts("Expand")
def expand(node: Node) -> Tensor:
    source = node.input()
    shape = node.broadcast_shape(source.shape, tuple(node.integers("shape", 1) or ()))
    return source if shape == source.shape else compute(shape, lambda at: node.element(source, at))


@converts("Tile")
def tile(node: Node) -> Tensor:
    source, repeats = node.input(), node.integers("repeats", 1) or []
    if len(repeats) != source.rank or min(repeats, default=0) < 0:
        node.invalid(f"repeats {repeats} do not suit shape {list(source.shape)}")

    def element(at: Point) -> Expr:
        rows = zip(at, source.shape, repeats, strict=True)
        return source[[index % max(1, n) if times > 1 else index for index, n, times in rows]]

    return compute([n * times for n, times in zip(source.shape, repeats, strict=True)], element)
