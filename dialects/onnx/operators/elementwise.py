"""Broadcasting arithmetic, comparisons and logic."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from stepwell.dialects.builtin import BOOL, FLOAT64
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.scalar import (
    Const,
    Expr,
    apply,
    arithmetic,
    compare,
    maximum,
    minimum,
    select,
)


def absolute(x: Expr) -> Expr:
    if x.dtype.kind == "u":
        return x
    # Upstream does not lower math.absi for a GPU.
    return apply("math.absf", x) if x.dtype.kind == "f" else select(x < 0, -x, x)


def real(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Extend a function of floats to integers, through float64."""
    return lambda x: cast(function(x if x.dtype.kind == "f" else cast(x, FLOAT64)), x.dtype)


def power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and exponent.value in (1, 2, 3):
        return functools.reduce(operator.mul, [base] * int(exponent.value))
    if "f" not in (base.dtype.kind, exponent.dtype.kind):
        return _integer_power(base, exponent)
    return real(lambda x: apply("math.powf", x, cast(exponent, x.dtype)))(base)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. Past 63 only the exponent's parity can matter without an overflow."""
    reduced = select((exponent < 0) | (exponent > 63), (exponent & 1) + 62, exponent)
    result: Expr = Const(1, base.dtype)
    square = base
    for bit in range(6):
        result = select(cast(reduced & (1 << bit), BOOL), result * square, result)
        square = square * square
    return select((exponent < 0) & compare("ne", absolute(base), 1), 0, result)


def _sign(x: Expr) -> Expr:
    positive = select(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else select(x < 0, -1, positive)


_MATH = {
    **{name: name.lower() for name in ("Exp", "Log", "Sqrt", "Erf", "Floor", "Ceil")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    "Round": "roundeven",
}
_RELATIONS = {
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: real(functools.partial(apply, f"math.{op}")) for name, op in _MATH.items()},
    **{name: functools.partial(compare, relation) for name, relation in _RELATIONS.items()},
    **dict.fromkeys(["And", "BitwiseAnd"], operator.and_),
    **dict.fromkeys(["Or", "BitwiseOr"], operator.or_),
    **dict.fromkeys(["Xor", "BitwiseXor"], operator.xor),
    **dict.fromkeys(["Not", "BitwiseNot"], operator.invert),
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": absolute,
    "Sign": _sign,
    "Pow": power,
    "Reciprocal": lambda x: 1 / x,
    "IsNaN": lambda x: compare("ne", x, x),
    "Where": select,
}
_VARIADIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Sum": operator.add,
    "Mean": operator.add,
    "Max": maximum,
    "Min": minimum,
}


@converts(*_FUNCTIONS)
def plain_function(node: Node) -> Tensor:
    return node.map(_FUNCTIONS[node.op_type], *node.inputs)


@converts(*_VARIADIC)
def variadic(node: Node) -> Tensor:
    combine = functools.partial(node.map, _VARIADIC[node.op_type])
    total = functools.reduce(combine, node.inputs[1:], node.input())
    return node.map(lambda x: x / len(node.inputs), total) if node.op_type == "Mean" else total


@converts("Div")
def divide(node: Node) -> Tensor:
    return node.map(functools.partial(_safely, "div"), node.input(0), _nonzero_divisor(node))


@converts("Mod")
def modulo(node: Node) -> Tensor:
    def element(x: Expr, divisor: Expr) -> Expr:
        rest = _safely("rem", x, divisor)
        if node.attribute("fmod") or x.dtype.kind == "u":
            return rest
        moved = select((rest < 0) ^ (divisor < 0), rest + divisor, rest)
        zero = select(divisor < 0, Const(-0.0, x.dtype), 0) if x.dtype.kind == "f" else 0
        return select(cast(rest, BOOL), moved, zero)

    return node.map(element, node.input(0), _nonzero_divisor(node))


def _nonzero_divisor(node: Node) -> Tensor:
    divisor = node.input(1)
    if divisor.dtype.kind != "f":
        node.check(divisor, lambda x: cast(x, BOOL), "an integer is divided by zero")
    return divisor


def _safely(kind: str, x: Expr, divisor: Expr) -> Expr:
    """Divide without a trap: x86 has one for a zero divisor, and for the least integer over -1."""
    if x.dtype.kind == "f" or (isinstance(divisor, Const) and divisor.value > 0):
        return arithmetic(kind, x, divisor)
    traps = compare("eq", divisor, 0)
    if x.dtype.kind == "i":
        traps |= compare("eq", divisor, -1)
    special = -x if kind == "div" else 0
    return select(traps, special, arithmetic(kind, x, select(traps, 1, divisor)))


@converts("IsInf")
def is_inf(node: Node) -> Tensor:
    def element(x: Expr) -> Expr:
        positive = compare("eq", x, np.inf) & bool(node.attribute("detect_positive", 1))
        return positive | (compare("eq", x, -np.inf) & bool(node.attribute("detect_negative", 1)))

    return node.map(element, node.input())
