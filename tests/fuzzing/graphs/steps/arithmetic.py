"""Elementwise operators, casts and reductions."""

import math

import numpy as np
import onnx

from fuzzing.graphs.growth import FLOAT
from fuzzing.graphs.values import require

INTEGERS = ["int32", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64"]
_ACTIVATIONS = ["Relu", "Relu", "Relu", "Neg", "Abs", "LeakyRelu", "Softsign", "Identity"]
_CURVES = [
    "Tanh",
    "Sigmoid",
    "Erf",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "Elu",
    "Selu",
    "Softplus",
    "Mish",
    "Exp",
    "Sin",
    "Cos",
]
_CONSTANTS = [3, -2, 0.1, 7, 1, -0.5, 0, np.inf, 1e38, 1e-30, 1e20, -1e20]
_REDUCTIONS = [
    "Sum",
    "Mean",
    "Max",
    "Min",
    "Mean",
    "Max",
    "L1",
    "L2",
    "SumSquare",
    "LogSumExp",
    "Prod",
]


def activation(g, x=None):
    x = x or g.operand(range(6), kinds="fi")
    if g.one_in(6) and x.dtype.kind == "f":
        return g.node(
            "Clip", x, min=x.dtype.type(g.pick([0, -1])), max=x.dtype.type(g.pick([6, 1]))
        )
    return g.node(g.pick(_ACTIVATIONS), x)


def curve(g):
    return g.node(g.pick(_CURVES), g.operand(range(6), FLOAT))


def of_positives(g):
    x = g.operand(range(6), kinds="f")
    positive = g.node("Add", g.node("Abs", x), g.constant(0.5, x.dtype))
    if op := g.pick([None, "Sqrt", "Reciprocal", "Log"]):
        return g.node(op, positive)
    return g.node("Pow", positive, g.constant(g.pick([2, 0.5, 3, -1, 1.5]), x.dtype))


def broadcast_shape(g, x):
    """Mostly one that `x` contains. At times `x` is broadcast as well."""
    shape = [g.pick([1, n]) if n != 1 else g.pick([1, 1, 1, 3]) for n in x.shape]
    per_channel = [n if axis == 1 else 1 for axis, n in enumerate(x.shape)][1:]
    return g.pick([x.shape, (), per_channel, x.shape[-1:], shape, shape[1:], [2, *shape]])


def binary(g, x=None):
    x = x or g.operand(range(6), kinds="fiu")
    op = g.pick(["Add", "Mul", "Sub", "Add", "Mul", "Max", "Min", "PRelu", "Sum", "Mean"])
    other = g.partner(broadcast_shape(g, x), x.dtype)
    require(x.dtype.kind == "f" or x.largest * other.largest < 2**31)
    if op == "PRelu":
        require(np.broadcast_shapes(x.shape, other.shape) == x.shape and x.dtype.kind == "f")
        return g.node(op, x, other)
    require(op not in ("Max", "Min", "Sum", "Mean") or g.opset >= 8 or x.shape == other.shape)
    return g.node(op, *([other, x] if g.one_in(3) else [x, other]))


def residual(g):
    x = g.operand(range(6), kinds="fiu")
    same = [each for each in g.in_scope if (each.shape, each.dtype) == (x.shape, x.dtype)]
    return g.node("Add", x, g.pick(same))


def divide(g):
    x = g.operand(range(6), kinds="fiu")
    divisor = g.data(broadcast_shape(g, x), x.dtype, is_weight=True)
    if x.dtype.kind != "f":
        divisor = np.where(np.abs(divisor.astype(float)) <= 1, 3, divisor).astype(x.dtype)
    op = "Div" if x.dtype.kind == "f" else g.pick(["Div", "Mod"])
    return g.node(op, x, (g.input if g.one_in(3) else g.weight)(divisor))


def scales_and_shifts(g, x=None):
    """By constants that no pass may combine, or move into the layer before."""
    x = x or g.operand(range(1, 6), FLOAT)
    require(x.dtype == FLOAT and x.rank)
    per_channel = [n if axis == 1 else 1 for axis, n in enumerate(x.shape)][1:]
    shape = per_channel if x.rank > 2 and not g.one_in(3) else g.pick([x.shape[-1:], ()])
    if g.one_in(4):
        rounder = g.constant(np.full(shape, 1.5 * 2**23), FLOAT)
        return g.node(
            "Sub", g.node("Add", g.node("Div", x, g.constant(4, FLOAT)), rounder), rounder
        )
    for _ in range(g.pick([1, 2, 2, 3])):
        operand = g.constant(g.random().choice(_CONSTANTS, shape), FLOAT)
        x = g.node(g.pick(["Mul", "Div", "Add", "Sub"]), x, operand)
    return x


def select(g):
    x = g.operand(range(6), kinds="fiu")
    mask = g.partner(broadcast_shape(g, x), np.dtype(bool))
    return g.node("Where", mask, x, g.partner(g.pick([(), x.shape]), x.dtype))


def compare(g, x=None):
    x = x or g.operand(range(6), kinds="fiu", exact=True)
    op = g.pick(["Less", "Greater", "Equal", "LessOrEqual"])
    mask = g.node(op, x, g.parameter(broadcast_shape(g, x), x.dtype))
    if logic := g.pick([None, "And", "Or", "Xor"]):
        mask = g.node(logic, g.node("Not", mask), g.partner(mask.shape, mask.dtype))
    return mask


def jump(g, x=None):
    x = x or g.operand((2, 1, 3, 4), FLOAT, exact=True)
    op = g.pick(["Floor", "Round", "Sign", "ArgMax", "ArgMin", "TopK"])
    if not op.startswith(("Arg", "Top")):
        return g.node(op, x)
    require(x.shape[axis := g.axis(x)])
    if op == "TopK":
        return g.node(op, x, results=2, axis=axis, K=[g.integer(1, x.shape[axis])])[0]
    return g.node(op, x, axis=axis, keepdims=g.pick([1, 0]))


def cast(g):
    x = g.operand(range(6))
    floats = ["float32", "float32", "float64", "float16"]
    to = np.dtype(g.pick([*floats, *INTEGERS, "bool"] if x.is_exact else floats))
    if x.dtype.kind == "f" and to.kind in "iu":  # what does not fit is undefined
        require(
            x.is_finite
            and x.largest < np.iinfo(to).max
            and (to.kind == "i" or (x.array >= 0).all())
        )
    is_lossless = x.dtype.kind != "f" or to.itemsize >= x.dtype.itemsize
    code = onnx.helper.np_dtype_to_tensor_dtype(to)
    # ONNX Runtime rounds float64 twice on its way to float16.
    reference = (lambda array: [array.astype(to)]) if to == np.float16 else None
    return g.node("Cast", x, to=code, exact=is_lossless and to != np.float16, reference=reference)


def integers(g):
    """Arithmetic in one width, on what was computed in another."""
    x = g.operand(range(5), np.dtype(g.pick(INTEGERS)))
    op = g.pick(["Add", "Sub", "Mul", "Max", "BitwiseAnd", "BitwiseXor", "BitShift"])
    if op == "BitShift":
        direction = g.pick(["RIGHT", "LEFT"])
        x = g.node(op, x, g.constant(g.integer(0, 7), x.dtype), direction=direction)
    else:
        require(x.largest < 2**20)
        x = g.node(op, x, g.parameter(broadcast_shape(g, x), x.dtype))
    to = np.dtype(g.pick([*INTEGERS, "float32"]))
    return g.node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(to), exact=True)


def reduction(g, x=None):
    x = x or g.operand((2, 0, 1, 3, 4, 5), kinds="fi")
    kind = g.pick(_REDUCTIONS if x.array.dtype == FLOAT else ["Sum", "Max", "Min"])
    axes = sorted({g.axis(x) % x.rank for _ in range(g.pick([1, 1, 2, 0]) if x.rank else 0)})
    terms = math.prod(x.shape[axis] for axis in axes or range(x.rank))
    require(x.array.size or ((kind in ("Sum", "L1") or terms) and axes))
    require(x.dtype.kind != "b" or kind != "Sum")
    require(x.dtype.kind == "f" or kind != "Sum" or x.largest * terms < np.iinfo(x.dtype).max)
    require(kind != "Prod" or terms < 9)
    axes = [axis - x.rank * (g.opset >= 11 and g.one_in(3)) for axis in axes]
    keeps = g.pick([1, 0])

    def log_sum_exp(array, *_):
        """ONNX Runtime loses a NaN beside an infinity."""
        total = np.logaddexp.reduce(array.astype(float), tuple(axes) or None, keepdims=bool(keeps))
        return [np.asarray(total, array.dtype)]

    reference = log_sum_exp if kind == "LogSumExp" else None
    return g.node(f"Reduce{kind}", x, axes=axes or None, keepdims=keeps, reference=reference)


def running_sum(g):
    x = g.operand((1, 2, 3, 4), FLOAT)
    return g.node("CumSum", x, axis=g.axis(x), exclusive=g.pick([0, 1]), reverse=g.pick([0, 1]))


STEPS = [activation] * 3 + [binary] * 4 + [reduction] * 4 + [residual, cast, integers, curve] * 2
STEPS += [of_positives, divide, select, compare, jump, running_sum, scales_and_shifts]
