"""Less common operators. They share the draws of a few steps."""

import numpy as np

from fuzzing.graphs.growth import FLOAT
from fuzzing.graphs.steps import arithmetic, movement, products, windows
from fuzzing.graphs.values import require


def _einsum(g):
    x = g.operand((2, 3, 4), FLOAT)
    require(x.array.size)
    extents = dict(zip("abcd", x.shape, strict=False)) | {"e": g.pick([8, 1, 17])}
    own = "abcd"[: x.rank]
    other = _shuffled(g, [each for each in extents if g.one_in(2)])
    kept = _shuffled(g, [each for each in extents if each in own + other and not g.one_in(3)])
    weights = g.partner([extents[each] for each in other], FLOAT, 0.3)
    return g.node("Einsum", x, weights, equation=f"{own},{other}->{kept}")


def _shuffled(g, letters):
    return "".join(letters[number] for number in g.permutation(len(letters)))


def _local_norm(g):
    x = windows.image(g, dtype=FLOAT)
    require(x.shape[0])
    op = g.pick(["LRN", "LpNormalization", "GroupNormalization", "LpPool"])
    if op == "LRN":
        require(x.rank == 4)
        return g.node(op, x, size=g.pick([3, 1, 5]), alpha=0.1)
    if op == "LpNormalization":  # whose result for a row of zeros is not defined
        return g.node(op, g.node("Exp", g.node("Softsign", x)), axis=g.axis(x), p=g.pick([2, 1]))
    if op == "LpPool":
        return g.node(op, x, kernel_shape=[min(n, 2) for n in x.shape[2:]], p=g.pick([2, 1]))
    require(g.opset >= 21)
    groups, _ = windows.groups_and_features(g, x.shape[1])
    scale, shift = (g.parameter(x.shape[1:2]) for _ in range(2))
    norm = products.Norm((x.shape[0], groups, -1), (-1, *[1] * (x.rank - 2)), 0.5)
    return norm.node(g, op, x, scale, shift, num_groups=groups)


def _interpolate(g):
    """To any size. Unlike the nearest pixel, the result does not jump with a coordinate."""
    x = g.operand((4,), FLOAT, new=lambda: g.opened([1, g.pick(windows.CHANNELS), 5, 6], "bcll"))
    require(x.array.size and g.opset >= 13 and max(x.shape[2:]) <= windows.LONGEST_INTERPOLATED)
    sizes = [*x.shape[:2], g.integer(2, 17), g.integer(2, 17)]
    how = g.pick(["half_pixel", "asymmetric", "align_corners"])
    settings = {"mode": g.pick(["linear", "cubic"]), "coordinate_transformation_mode": how}
    return g.node("Resize", x, sizes=sizes, **settings)


def _index(g):
    x = g.operand((2, 1, 3, 4), kinds="fi")
    require(x.array.size)
    place = g.input if g.one_in(2) else g.constant
    if g.one_in(2):
        depth = g.integer(1, x.rank)
        indices = place(g.random().integers(0, x.shape[:depth], (g.pick([3, 1, 9]), depth)))
        return g.node("GatherND", x, indices, exact=True)
    axis = g.axis(x)
    order = g.random().random(x.shape).argsort(axis).take(range(-(-x.shape[axis] // 2)), axis)
    updates = g.partner(order.shape, x.dtype)
    return g.node("ScatterElements", x, place(order), updates, axis=axis, exact=True)


def _mark_maxima(g):
    x = g.operand((4, 3), FLOAT, exact=True)
    require(x.array.size)
    if g.one_in(2):
        kernel = [min(n, 2) for n in x.shape[2:]]
        return g.node("MaxPool", x, results=2, kernel_shape=kernel, strides=kernel)
    places = g.node("ArgMax", x, axis=1, keepdims=0)
    depth, values = g.constant([x.shape[1]]), g.constant([0, 1], FLOAT)
    return g.node("OneHot", places, depth, values, axis=g.pick([-1, 1]), exact=True)


def _recur(g):
    def new():
        return g.opened([g.integer(1, 4), g.pick([1, 2]), g.pick([3, 16])], "bb.")

    x = g.operand((3,), FLOAT, new=new)
    require(x.array.size and x.shape[0] < 6)
    op, gates = g.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, count = g.pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    hidden = g.pick([8, 1, 5])
    weights = (g.parameter([count, gates * hidden, n], scale=0.2) for n in (x.shape[2], hidden))
    settings = {"hidden_size": hidden, "direction": direction}
    return g.node(op, x, *weights, results=2, **settings)


def _reverse_sequences(g):
    x = g.operand((2, 3, 4))
    require(x.array.size)
    lengths = g.input(g.random().integers(1, x.shape[0] + 1, x.shape[1], np.int64))
    return g.node("ReverseSequence", x, lengths, exact=True)


def assorted(g):
    options = [_einsum, _einsum, _local_norm, _interpolate, _index, _mark_maxima, _recur]
    return g.pick([*options, _reverse_sequences])(g)


def in_float16(g):
    """Several nodes in a row, at times on numbers whose squares overflow."""
    x = g.input(g.data(products.rows_shape(g), np.float16, g.pick([1, 300])))
    g.in_scope.append(x)
    g.node("Mul", x, g.partner(x.shape, x.dtype))
    steps = [arithmetic.binary, products.normalisation, products.matmul, arithmetic.reduction]
    steps += [arithmetic.cast, movement.transpose, movement.concat, arithmetic.divide]
    for _ in range(3):
        with g.tentatively():
            g.pick(steps)(g)


STEPS = [assorted] * 6 + [in_float16] * 3
