"""Quantised layers. Every scale is a power of two, so no sum rounds, and the integers are exact."""

import math

import numpy as np

from fuzzing.graphs.growth import FLOAT
from fuzzing.graphs.steps import movement, products, windows
from fuzzing.graphs.values import require

_MOST_TERMS = 400  # of at most 255 x 127, whose sum float32 must hold


def _parameters(g, scale, dtype):
    zero = g.pick([0, 3, 100, 127]) + g.pick([0, np.iinfo(dtype).min])
    return g.constant(scale, FLOAT), g.constant(zero, dtype)


def _byte_type(g):
    return np.dtype(g.pick(["uint8", "int8"]))


def rounded(g, x):
    """Quantised and dequantised, over most of its range. The scale comes with it."""
    largest = g.agreed(min(max(x.largest, 1), 1e3))
    scale = 2.0 ** math.ceil(math.log2(largest / g.pick([128, 400])))
    both = _parameters(g, scale, _byte_type(g))
    integers = g.node("QuantizeLinear", x, *both)
    return g.node("DequantizeLinear", integers, *both, exact=True), scale


def _weights(g, shape, axis):
    per_feature = g.opset >= 13 and g.one_in(2)
    scales = 2.0 ** g.random().integers(-10, -7, [shape[axis]] * per_feature)
    zeros = np.zeros(scales.shape) + g.pick([0, 0, 0, -3])
    parameters = g.constant(scales, FLOAT), g.constant(zeros, np.int8)
    integers = g.parameter(shape, "int8")
    axis = axis if per_feature else None
    return g.node("DequantizeLinear", integers, *parameters, axis=axis, exact=True)


def _bias(g, features, scale):
    return g.constant(g.random().integers(-99, 99, features) * scale / 256, FLOAT)


def _filter_shape(g, x):
    geometry = windows.Geometry.drawn(g, x.rank - 2)
    geometry.auto_pad = "NOTSET"
    groups, features = windows.groups_and_features(g, x.shape[1])
    shape = groups * features, x.shape[1] // groups, *geometry.fitted(x.shape[2:]).kernel.tolist()
    require(math.prod(shape[1:]) <= _MOST_TERMS and x.shape[0])
    return shape, geometry.settings | {"group": groups}


def _ending(g, x):
    x = g.node("Relu", x) if g.one_in(2) else x
    if g.one_in(4):
        return x
    x, _ = rounded(g, x)
    moves = [None, movement.transpose, movement.reshape, movement.slice_, movement.concat]
    if move := g.pick([*moves, *[_max_pool] * (x.rank == 4)]):
        x = move(g, x)
        return rounded(g, x)[0] if x.is_exact and g.one_in(2) else x
    return x


def _max_pool(g, x):
    return g.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 1], pads=[1, 0, 0, 1])


def conv(g):
    x, scale = rounded(g, windows.image(g, dtype=FLOAT, exact=True))
    shape, settings = _filter_shape(g, x)
    operands = [x, _weights(g, shape, 0), *[_bias(g, shape[0], scale)] * g.one_in(2)]
    return _ending(g, g.node("Conv", *operands, exact=True, **settings))


def dense(g):
    source = g.operand((2, 3, 4), FLOAT, exact=True, new=lambda: products.rows_shape(g))
    (x, scale), columns = rounded(g, source), g.pick(products.WIDTHS)
    require(0 < x.shape[-1] <= _MOST_TERMS)
    y = g.node("MatMul", x, _weights(g, (x.shape[-1], columns), 1), exact=True)
    return _ending(g, g.node("Add", y, _bias(g, columns, scale), exact=True) if g.one_in(2) else y)


def residual(g):
    x = g.operand((4, 2, 3), FLOAT, exact=True)
    sides = x, g.partner(x.shape, FLOAT)
    require(sides[1].is_exact)
    (first, one), (second, other) = (rounded(g, each) for each in sides)
    require(1 / 256 < one / other < 256)
    return _ending(g, g.node("Add", first, second, exact=True))


def on_codes(g):
    """QLinearConv and QLinearMatMul. The weights are as in `integer_product`."""
    x = windows.image(g, dtype=np.dtype("uint8"))
    op, (shape, settings) = "QLinearConv", _filter_shape(g, x)
    if g.one_in(2):
        op, shape, settings = "QLinearMatMul", (x.shape[-1], g.pick(products.WIDTHS)), {}
    weights = g.constant(g.data(shape, "int8") // 4, np.int8)
    operands = [x, *_parameters(g, 0.5, x.dtype), weights, g.constant(0.25, FLOAT)]
    operands += [g.constant(0, np.int8), g.constant(g.pick([16, 2]), FLOAT)]
    # An even zero point, since engines differ on whether it is added before ties are rounded.
    return g.node(op, *operands, g.constant(g.pick([0, 128]), x.dtype), **settings)


def integer_product(g):
    """Weights of seven bits, since ONNX Runtime adds pairs of products in sixteen."""
    x = windows.image(g, dtype=_byte_type(g))
    op, (shape, settings) = "ConvInteger", _filter_shape(g, x)
    if g.one_in(2):
        op, shape, settings = "MatMulInteger", (x.shape[-1], g.pick(products.WIDTHS)), {}
    weights = g.data(shape, _byte_type(g)) // 4
    zeros = (g.constant(g.pick([0, 5]), each.dtype) for each in (x, weights))
    return g.node(op, x, g.constant(weights, weights.dtype), *zeros, **settings)


STEPS = [conv] * 3 + [dense] * 2 + [integer_product, residual, on_codes]
