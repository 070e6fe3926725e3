"""Operators that move elements, and compute none."""

import math

import numpy as np

from fuzzing.graphs.growth import FLOAT
from fuzzing.graphs.values import require

_RANKS = (2, 1, 3, 4, 5)


def transpose(g, x=None):
    x = x or g.operand(_RANKS)
    usual = [(0, *range(2, x.rank), 1), (0, x.rank - 1, *range(1, x.rank - 1))] * (x.rank > 2)
    order = g.pick([None, g.permutation(x.rank), g.permutation(x.rank), *usual])
    return g.node("Transpose", x, perm=order)


def reshape(g, x=None):
    x = x or g.operand((*_RANKS, 0))
    shape = list(x.shape) or [1]
    axis = g.integer(0, len(shape) - 1)
    merged = math.prod(shape[span := slice(axis, axis + g.pick([2, 1, 3]))])
    factor = g.pick([n for n in range(1, min(merged, 64) + 1) if merged % n == 0] or [1])
    shape[span] = g.pick([[merged], [factor, merged // factor]])
    if 0 in shape:
        return g.node("Reshape", x, shape=shape, allowzero=1)
    if g.one_in(3):
        shape[g.integer(0, len(shape) - 1)] = -1
    return g.node("Reshape", x, shape=shape)


def change_rank(g):
    x = g.operand((*_RANKS, 0))
    if (units := [axis for axis, n in enumerate(x.shape) if n == 1]) and g.one_in(2):
        return g.node("Squeeze", x, axes=g.pick([None, [g.pick(units)]]))
    if g.one_in(2):
        return g.node("Flatten", x, axis=g.integer(0, x.rank))
    return g.node("Unsqueeze", x, axes=[g.integer(0, x.rank)])


def slice_(g, x=None):
    x = x or g.operand(_RANKS)
    axes = sorted({g.axis(x) % x.rank for _ in range(g.pick([1, 1, 2]))})
    steps = [g.pick([1, 1, 1, 2, 3, -1, -2]) if g.opset >= 10 else 1 for _ in axes]
    starts, ends = [], []
    for axis, step in zip(axes, steps, strict=True):
        size = x.shape[axis]
        starts.append(start := g.integer(0, max(0, size - 1)))
        ends.append(g.pick([9999 * step, 9999 * step, start + step * g.integer(0, size)]))
        starts[-1] -= size * g.one_in(4)
    steps = steps if g.opset >= 10 else None
    if steps and g.one_in(6):  # where ONNX's inference has a shape that no exporter means
        ends, taken = [g.pick([2**63 - 1, 2**31 - 1])] * len(axes), [slice(None)] * x.rank
        for axis, start, step in zip(axes, starts, steps, strict=True):
            taken[axis] = slice(start, None, step)
        settings = {"starts": starts, "ends": ends, "axes": axes, "steps": steps}
        return g.node("Slice", x, reference=lambda array, *_: [array[*taken]], **settings)
    return g.node("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)


def pad(g, x=None):
    x = x or g.operand(_RANKS, kinds="fiu")
    mode = g.pick(["constant", "constant", "constant", "edge", "reflect", "wrap"])
    require(mode != "wrap" or g.opset >= 19)
    require(x.array.size or mode == "constant")
    pads = np.array([g.pick([0, 0, 1, 2, 3]) for _ in range(2 * x.rank)])
    if x.rank > 3 and not g.one_in(4):
        pads[[0, 1, x.rank, x.rank + 1]] = 0
    if mode != "constant":
        return g.node("Pad", x, pads=np.minimum(pads, np.tile(x.shape, 2) - 1), mode=mode)
    if x.shape[axis := g.integer(0, x.rank - 1)] > 1 and g.one_in(6):
        pads[axis + g.pick([0, x.rank])] = -1
    fill = g.pick([None, x.dtype.type(3)])
    return g.node("Pad", x, pads=pads, **{"constant_value" if g.opset >= 11 else "value": fill})


def concat(g, x=None):
    x = x or g.operand(_RANKS)
    axis, parts = g.axis(x), [x]
    for _ in range(g.pick([1, 1, 2, 0])):
        shape = list(x.shape)
        shape[axis] = g.pick([shape[axis], shape[axis], 1, 3, 8, 0])
        parts.insert(g.integer(0, len(parts)), g.partner(shape, x.dtype))
    return g.node("Concat", *parts, axis=axis)


def split(g):
    x = g.operand(_RANKS)
    first = g.integer(0, x.shape[axis := g.axis(x)])
    return g.node("Split", x, results=2, axis=axis, split=[first, x.shape[axis] - first])


def repeat(g):
    x = g.operand((*_RANKS, 0))
    if x.rank and g.one_in(2):
        return g.node("Tile", x, repeats=[g.pick([1, 1, 2, 3]) for _ in x.shape])
    shape = [g.pick([1, 3, 16]) if n == 1 else g.pick([1, n]) for n in x.shape]
    return g.node("Expand", x, shape=g.pick([[], [2], [1]]) + shape)


def _indices(g, shape, size):
    """In range, and from the end where the opset allows that."""
    require(size)
    drawn = g.random().integers(-size * (g.opset >= 11), size, shape)
    array = np.asarray(drawn, g.pick([np.int64, np.int32]))
    return g.input(array) if g.one_in(2) else g.constant(array, array.dtype)


def gather(g, x=None):
    x = x or g.operand(_RANKS)
    axis = g.axis(x)
    if g.one_in(4):
        shape = [g.integer(min(n, 1), n) for n in x.shape]
        return g.node("GatherElements", x, _indices(g, shape, x.shape[axis]), axis=axis)
    shape = g.pick([(), (1,), (5,), (2, 3), (17,), (0,)])
    return g.node("Gather", x, _indices(g, shape, x.shape[axis]), axis=axis)


def scatter(g):
    x = g.operand(_RANKS, kinds="fi")
    require(x.array.size)
    rows = g.random().permutation(x.shape[0])[: g.integer(1, x.shape[0]), None]
    indices = g.input(rows) if g.one_in(2) else g.constant(rows)
    updates = g.partner((len(rows), *x.shape[1:]), x.dtype)
    how = g.pick([None, "add", "max"]) if g.opset >= 18 else None
    require(how is None or x.dtype != np.float16)
    return g.node("ScatterND", x, indices, updates, reduction=how, exact=how != "add")


def rearrange(g):
    x = g.operand((4,), FLOAT, new=lambda: [1, g.pick([4, 12]), g.pick([2, 6]), g.pick([4, 10])])
    require(x.array.size)
    if x.shape[1] % 4 == 0 and g.one_in(2):
        return g.node("DepthToSpace", x, blocksize=2, mode=g.pick([None, "CRD"]))
    if x.shape[2] % 2 == x.shape[3] % 2 == 0:
        return g.node("SpaceToDepth", x, blocksize=2)
    return g.node("Trilu", x, k=g.integer(-2, 2), upper=g.pick([1, 0]))


STEPS = [transpose, slice_] * 4 + [reshape, concat, pad] * 3 + [gather, change_rank] * 2
STEPS += [split, repeat, scatter, rearrange]
