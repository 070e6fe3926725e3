"""Steps that are of interest only at several sizes."""

import numpy as np
import onnx

from fuzzing.graphs.growth import FLOAT
from fuzzing.graphs.steps import arithmetic, movement, products, windows
from fuzzing.graphs.values import require

_RANKS = (2, 1, 3, 4)


def stretch(g):
    """An operand that is 1 on some axes in some calls, and so broadcasts."""
    x = g.operand(_RANKS, kinds="f")
    shape = [g.varied([n, n, 1]) if g.one_in(2) else n for n in x.shape]
    other = g.input(g.data(shape, x.dtype))
    if g.one_in(4):
        return g.node("Expand", other, shape=x.shape)
    return g.node(g.pick(["Add", "Mul", "Max"][: 2 + (g.opset >= 8)]), *_either_order(g, x, other))


def _either_order(g, *pair):
    return pair[::-1] if g.one_in(2) else pair


def stretched_product(g):
    x = g.operand((3, 4), FLOAT, new=lambda: g.opened([2, 5, g.pick(products.WIDTHS)], "blc"))
    shape = [*(g.varied([n, 1]) for n in x.shape[:-2]), x.shape[-1], g.pick(products.WIDTHS)]
    return windows.followed(g, g.node("MatMul", x, g.input(g.data(shape, FLOAT, 0.2))))


def join(g):
    """With an input whose length is open too, as a cache is."""
    x = g.operand(_RANKS)
    shape, axis = list(x.shape), g.axis(x)
    shape[axis] = g.varied([3, 0, 1, 2, 7, 16, 17])
    return g.node("Concat", *_either_order(g, x, g.input(g.data(shape, x.dtype))), axis=axis)


def long_sum(g):
    """Over an open number of terms, which may be more than one run holds."""
    terms = g.varied([9, 2047, 2048, 2049, 4097, 130, 1, 0])
    rows = g.varied([2, 1, 3]) if g.one_in(2) else g.pick([1, 4])
    x = g.input(g.data([terms, rows] if (is_first := g.one_in(3)) else [rows, terms], FLOAT))
    g.in_scope.append(x)
    if g.one_in(2):
        return g.pick([arithmetic.reduction, lambda g, _: products.softmax(g)])(g, x)
    other = g.input(g.data([terms, g.pick([8, 1, 3])], FLOAT, 0.05))
    return g.node("MatMul", g.node("Transpose", x) if is_first else x, other)


def fresh_attention(g):
    shape = [g.pick([1, 2]), 19, g.pick([2, 1, 3]), g.pick([8, 16, 7])]
    g.in_scope.append(g.input(g.data(g.opened(shape, "bl.."), FLOAT)))
    return products.attention(g)


def wide_matmul(g):
    """Large enough for panels, whose weights may be stored in fewer bits."""
    depth, columns = g.pick([64, 67, 130]), g.pick([64, 67, 130, 160])
    x = g.input(g.data(g.opened([g.pick([1, 2]), 7, depth], "bl."), FLOAT))
    stored = g.pick([FLOAT, np.float16, np.int8 if g.opset >= 13 else np.float16])
    weights = g.weight(g.data([depth, columns], stored, depth**-0.5, is_weight=True), "c")
    if stored == np.int8:
        scales = g.constant(g.random().uniform(0.5, 1, columns) / 500, FLOAT)
        weights = g.node("DequantizeLinear", weights, scales, axis=1)
    elif stored == np.float16:
        weights = g.node("Cast", weights, to=onnx.TensorProto.FLOAT)
    return windows.followed(g, g.node("MatMul", x, weights))


def rescale(g):
    """By scales, which suit every size, where `resize` gives the sizes."""
    x = windows.image(g, dtype=FLOAT)
    require(g.opset >= 13)
    mode = g.pick(["nearest", "linear"]) if x.rank == 4 else "nearest"
    scales = np.float32([1, 1, *(g.pick([2, 1, 4]) for _ in x.shape[2:])])
    return g.node("Resize", x, scales=scales, mode=mode, exact=mode == "nearest")


def positions(g):
    """A Range over an axis, which picks rows of a table or is added to the tensor."""
    x = g.operand(_RANKS, FLOAT)
    ends = g.constant(0), g.constant(x.shape[axis := g.integer(0, x.rank - 1)]), g.constant(1)
    numbers = g.node("Range", *ends)
    if g.one_in(2):
        return g.node("Gather", x, g.node("Sub", g.constant(-1), numbers), axis=axis)
    column = g.node("Reshape", numbers, shape=[-1, *[1] * (x.rank - 1 - axis)])
    return g.node("Add", x, g.node("Cast", column, to=onnx.TensorProto.FLOAT, exact=True))


# Sizes from data


def _fed(g, *values):
    return g.input(np.array(values, np.int64))


def _mask(g, shape):
    return g.input(np.asarray(g.random().random(shape) < g.varied([0.5, 0.5, 0.1, 0, 1])))


def select_rows(g):
    x = g.operand(_RANKS, kinds="fi")
    mask = _mask(g, [x.shape[axis := g.axis(x)]])
    if g.one_in(2):
        return g.node("Compress", x, mask, axis=axis, exact=True)
    return g.node("Gather", x, g.node("Squeeze", g.node("NonZero", mask), axes=[0]), axis=axis)


def select_elements(g):
    x = g.operand(_RANKS, kinds="fi")
    require(x.array.size < 5000)
    places = g.node("Transpose", g.node("NonZero", _mask(g, x.shape)))
    return g.node("GatherND", x, places, exact=True)


def largest(g):
    x = g.operand(_RANKS, FLOAT, exact=True)
    require(0 < (size := x.shape[axis := g.axis(x)]) < 300 and g.opset >= 10)
    count = _fed(g, g.varied([(size + 1) // 2, 1, size]))
    return g.node("TopK", x, count, results=2, axis=axis)[0]


def fed_slice(g):
    x = g.operand(_RANKS)
    require(g.opset >= 10)
    size, step = x.shape[axis := g.axis(x)], g.pick([1, 1, 2, -1])
    start, end = (
        _fed(g, g.varied([n, n, 0, 1, -1, -2, size, 99, -99]))
        for n in (0, size)[:: step // abs(step)]
    )
    return g.node("Slice", x, start, end, axes=[axis], steps=[step])


def fed_repeat(g):
    x = g.operand(_RANKS, kinds="fi")
    counts = [g.varied([2, 1, 0, 3]) if g.one_in(2) else 1 for _ in x.shape]
    if g.one_in(2):
        return g.node("Tile", x, _fed(g, *counts))
    require(g.opset >= 11 and x.array.size)
    return g.node("Pad", x, _fed(g, *counts, *counts[::-1]))


def then(step):
    def followed(g):
        x = step(g)
        return windows.followed(g, x) if x.dtype == FLOAT else movement.transpose(g, x)

    return followed


STEPS = [stretch] * 3 + [wide_matmul] * 2 + [fresh_attention] * 4 + [long_sum, join] * 3
STEPS += [stretched_product, rescale, positions, then(select_rows), then(fed_slice)] * 2
STEPS += [select_elements, then(largest), then(fed_repeat)]
