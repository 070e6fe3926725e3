"""Folds shape arithmetic on open extents, an element at a time, into formulas."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from stepwell.dialects import extents
from stepwell.dialects.extents import Condition, Extent, Symbolic, Truth, equal, is_open, negated
from stepwell.dialects.ir.affine import Affine, ceil_div
from stepwell.dialects.ir.tensor import Concat, Load, Reshape, Slice, Tensor
from stepwell.dialects.linalg import Generic
from stepwell.dialects.onnx.conversion.constraints import Constraints
from stepwell.dialects.onnx.conversion.folding import Folder, run_scalar
from stepwell.dialects.scalar import Apply, Const, Expr, Index

_LONGEST_REDUCTION = 64
_SIMPLEST_FACTOR = 1 << 12  # the numerator or denominator of a float that formulas may hold


@dataclass(frozen=True)
class Unknown:
    """An element that only a kernel can compute."""

    tensor: Tensor
    at: tuple[int, ...]


@dataclass(frozen=True)
class _Real:
    """A float that is exactly `numerator` over a power of two."""

    numerator: Extent
    denominator: int = 1


Value: TypeAlias = Any  # a number, an open extent, a Condition, a _Real or an Unknown


class _NoFormulaError(Exception):
    pass


class OpenFolder:
    def __init__(self, folder: Folder, constraints: Constraints) -> None:
        self._folder, self._constraints = folder, constraints
        self._known: dict[tuple[Tensor, tuple[int, ...]], Value] = {}
        self._exactness: list[Truth] = []

    def fold(
        self, tensor: Tensor, scalars: Mapping[Tensor, Extent] | None = None
    ) -> tuple[list[float | Unknown], list[Truth]]:
        """The flat elements, and what must hold for no type to have rounded or wrapped them."""
        self._known = {(scalar, ()): value for scalar, value in (scalars or {}).items()}
        self._exactness = []
        points = list(np.ndindex(*tensor.shape))
        values = [_as_number(self._element(tensor, at), Unknown(tensor, at)) for at in points]
        return values, self._exactness

    def _element(self, tensor: Tensor, at: tuple[int, ...]) -> Value:
        if (tensor, at) not in self._known:
            try:
                self._known[tensor, at] = self._compute(tensor, at)
            except (_NoFormulaError, RecursionError):
                self._known[tensor, at] = Unknown(tensor, at)
        return self._known[tensor, at]

    def _compute(self, tensor: Tensor, at: tuple[int, ...]) -> Value:
        if is_open(*tensor.shape, *at):
            raise _NoFormulaError
        if (array := self._folder.fold(tensor)) is not None:
            return array[at].item()
        op = tensor.producer
        if (view := Reshape.of(op)) and not is_open(*view.source.shape):
            flat = np.ravel_multi_index(at, view.shape) if at else 0
            point = np.unravel_index(flat, view.source.shape)
            return self._element(view.source, tuple(map(int, point)))
        if (part := Slice.of(op)) and not is_open(*part.starts, *part.source.shape):
            box = zip(part.starts, part.steps, at, strict=True)
            return self._element(part.source, tuple(start + step * n for start, step, n in box))
        if concat := Concat.of(op):
            return self._in_concat(concat, at)
        if generic := Generic.of(op):
            return self._in_generic(generic, at)
        raise _NoFormulaError

    def _in_concat(self, concat: Concat, at: tuple[int, ...]) -> Value:
        axis, position = concat.axis, at[concat.axis]
        for source in concat.sources:
            if is_open(*source.shape):
                break
            if position < source.shape[axis]:
                return self._element(source, (*at[:axis], position, *at[axis + 1 :]))
            position -= source.shape[axis]
        raise _NoFormulaError

    def _in_generic(self, generic: Generic, at: tuple[int, ...]) -> Value:
        if is_open(*generic.window) or math.prod(generic.window) > _LONGEST_REDUCTION:
            raise _NoFormulaError
        points = ([*map(Affine.of, (*at, *inner))] for inner in np.ndindex(*generic.window))
        terms = [self._evaluate(generic.body, point) for point in points]
        if generic.reduction is None:
            return terms[0]
        start = generic.reduction.identity
        step = Apply(generic.reduction.op, (start, start), start.dtype)
        return functools.reduce(lambda total, term: self._apply(step, total, term), terms)

    def _evaluate(self, root: Expr, point: list[Affine]) -> Value:
        @functools.cache
        def value(node: Expr) -> Value:
            match node:
                case Const(number):
                    return number
                case Index(index):
                    return index.substitute(point).constant
                case Load(tensor, indices) if all(isinstance(value(i), int) for i in indices):
                    return self._element(tensor, tuple(map(value, indices)))
                case Apply("arith.select", (test, a, b)) if isinstance(value(test), int):
                    return value(a if value(test) else b)
                case Apply():
                    return self._apply(node, *map(value, node.operands))
            raise _NoFormulaError

        return value(root)

    def _apply(self, node: Apply, *operands: Value) -> Value:
        if all(isinstance(each, int | float) for each in operands):
            if (result := run_scalar(node, operands)) is None:
                raise _NoFormulaError
            return result
        kinds = {each.dtype.kind for each in (node, *node.operands)}
        if any(isinstance(each, Unknown) for each in operands) or "u" in kinds:
            raise _NoFormulaError
        name = node.op.partition(".")[2]
        if node.predicate:
            return self._settled(_compared(node.predicate[-2:], *operands))
        result = (self._of_reals if "f" in kinds else self._of_integers)(name, *operands)
        if isinstance(result, _Real):
            self._keep_within(result.numerator, 1 << (np.finfo(node.dtype).nmant + 1))
        elif isinstance(result, Symbolic) and node.dtype.itemsize < 8:
            self._keep_within(result, np.iinfo(node.dtype).max)
        return result

    def _of_integers(self, op: str, *operands: Value) -> Value:
        known, (first, *rest) = self._constraints, operands
        if op == "select":
            return self._selected(*operands)
        if any(isinstance(each, Condition) for each in operands):
            return self._of_conditions(op, *operands)
        if op in ("extsi", "trunci"):
            return first
        if op in ("divsi", "remsi") and known.proves(first >= 0) and known.proves(rest[0] >= 0):
            return first // rest[0] if op == "divsi" else first % rest[0]
        functions: dict[str, Callable[..., Extent]] = {
            **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul},
            **{"minsi": known.least, "maxsi": known.most},
        }
        if op not in functions:
            raise _NoFormulaError
        return functions[op](*operands)

    def _of_conditions(self, op: str, first: Truth, *rest: Truth) -> Value:
        if op == "extui":
            return self._selected(first, 1, 0)
        if op in ("andi", "ori"):
            return self._settled(first & rest[0] if op == "andi" else first | rest[0])
        if op == "xori" and rest[0] is True:
            return negated(first)
        raise _NoFormulaError

    def _of_reals(self, op: str, *operands: Value) -> Value:
        if op == "select":
            raise _NoFormulaError
        first, *rest = map(_as_real, operands)
        top, bottom = first.numerator, first.denominator
        if op in ("sitofp", "extf", "truncf"):
            return first
        if op in ("floor", "ceil"):
            return _Real(top // bottom if op == "floor" else ceil_div(top, bottom))
        if op == "fptosi" and self._constraints.proves(top >= 0):
            return top // bottom
        if op == "mulf":
            return _Real(top * rest[0].numerator, bottom * rest[0].denominator)
        if op == "divf" and _is_power_of_two(rest[0].numerator):
            return _Real(top * rest[0].denominator, bottom * rest[0].numerator)
        if op in ("addf", "subf"):
            other = rest[0].numerator * bottom * (1 if op == "addf" else -1)
            return _Real(top * rest[0].denominator + other, bottom * rest[0].denominator)
        raise _NoFormulaError

    def _selected(self, test: Value, then: Value, otherwise: Value) -> Value:
        if not all(isinstance(each, int | Symbolic) for each in (then, otherwise)):
            raise _NoFormulaError
        if not isinstance(test, Condition):
            return then if test else otherwise
        return extents.if_negative(test.margin, otherwise, then)

    def _settled(self, condition: Truth) -> Truth:
        for outcome, truth in (True, condition), (False, negated(condition)):
            if self._constraints.proves(truth):
                return outcome
        return condition

    def _keep_within(self, extent: Extent, limit: int) -> None:
        self._exactness += [extent <= limit, extent >= -limit]


def _compared(relation: str, left: Value, right: Value) -> Truth:
    if isinstance(left, Condition) or isinstance(right, Condition):
        raise _NoFormulaError
    if abs(right if isinstance(right, float) else 0) >= 2**31:  # a cast's test for saturation
        return relation == "ne" or (relation != "eq" and (relation[0] == "l") == (right > 0))
    first, second = _as_real(left), _as_real(right)
    a, b = first.numerator * second.denominator, second.numerator * first.denominator
    if relation in ("eq", "ne"):
        return equal(a, b) if relation == "eq" else negated(equal(a, b))
    compared: Truth = getattr(operator, relation)(a, b)
    return compared


def _as_real(value: Value) -> _Real:
    if isinstance(value, _Real):
        return value
    if isinstance(value, int | Symbolic):
        return _Real(value)
    if not isinstance(value, float) or not math.isfinite(value):
        raise _NoFormulaError
    ratio = Fraction(value)
    if ratio.denominator > _SIMPLEST_FACTOR:
        raise _NoFormulaError
    return _Real(ratio.numerator, ratio.denominator)


def _is_power_of_two(extent: Extent) -> bool:
    return not is_open(extent) and extent > 0 and extent.bit_count() == 1


def _as_number(value: Value, unknown: Unknown) -> float | Unknown:
    if isinstance(value, _Real):
        whole = extents.exact_quotient(value.numerator, value.denominator)
        return unknown if whole is None else whole
    if isinstance(value, Condition):
        return extents.if_negative(value.margin, 0, 1)
    number: float | Unknown = value
    return number
