"""A constant matrix as the few bits that each element is made from.

Its formula, over a column (loop 0) and a depth (loop 1), is cut where that leaves the least to
store. The parts below the cut are *fields*: codes, zero points and scales, whatever their format.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell.dialects.builtin import BOOL, Shape
from stepwell.dialects.extents import is_open
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.tensor import Load, Tensor
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Apply, Const, Expr, indices_of, loops_of, walk
from stepwell.dialects.views.inlining import inlined

COLUMN, DEPTH = range(2)
Range = tuple[int, int]
_LEAST_SIZE = 1 << 12  # elements; a smaller matrix stays in the cache anyway
_MOST_BITS = 20
_MOST_OPS = 24  # to widen an element


@dataclass(frozen=True)
class Field:
    value: Expr
    bits: int
    run: int
    """How many consecutive steps of the depth share a value."""
    is_signed: bool = False
    offset: int = 0
    """What is taken off an integer to store it."""

    @functools.cached_property
    def has_columns(self) -> bool:
        return COLUMN in loops_of(self.value)


@dataclass(frozen=True)
class Matrix:
    """A constant's formula over its columns and its depth."""

    formula: Expr
    shape: Shape
    fields: list[Field]
    bits: float

    @staticmethod
    def of(tensor: Tensor, point: Sequence[Affine], shape: Shape) -> Matrix | None:
        """None for a small one."""
        if is_open(*shape) or math.prod(shape) < _LEAST_SIZE:
            return None
        formula = inlined(tensor[point], shape, lambda *_: True)
        return Matrix(formula, shape, *_cheapest_fields(formula, shape))

    @staticmethod
    def in_product(generic: Generic, weights: Load) -> Matrix | None:
        """None unless `weights` have just the product's last axis and its one reduction."""
        loops = {generic.rank - 1: COLUMN, generic.rank: DEPTH}
        if len(generic.window) != 1 or loops_of(weights) != loops.keys():
            return None
        point = [affine.loop(loops.get(loop, 0)) for loop in range(len(generic.extents))]
        at, shape = [index.substitute(point) for index in weights.map or ()], generic.extents[-2:]
        return Matrix.of(weights.tensor, at, shape)

    @property
    def is_narrow(self) -> bool:
        below = {node for field in self.fields for node in walk(field.value)}
        ops = sum(isinstance(node, Apply) and node not in below for node in walk(self.formula))
        return (
            self.bits <= min(_MOST_BITS, 8 * self.formula.dtype.itemsize - 1) and ops <= _MOST_OPS
        )

    def with_fields(self, root: Expr, value: Callable[[Field], Expr]) -> Expr:
        """`root`, a part of the formula, with `value` of each field in it."""
        fields = {field.value: field for field in self.fields}

        @functools.cache
        def replaced(node: Expr) -> Expr:
            if node in fields:
                return value(fields[node])
            return (
                node.with_children(tuple(map(replaced, node.children))) if node.children else node
            )

        return replaced(root)


def _cheapest_fields(formula: Expr, shape: Shape) -> tuple[list[Field], float]:
    """Those from which `formula` follows with no further index, and their bits for each element."""

    def cost(fields: list[Field]) -> float:
        return sum(f.bits / f.run / (1 if f.has_columns else shape[COLUMN]) for f in fields)

    @functools.cache
    def cut(node: Expr) -> list[Field] | None:
        if isinstance(node, Const):
            return []
        is_stored = node.dtype != BOOL and _reads_memory(node)
        own = [_field(node, shape)] if is_stored else None
        if not isinstance(node, Apply) or None in (parts := list(map(cut, node.operands))):
            return own
        below = list(dict.fromkeys(field for part in parts for field in part or ()))
        return own if own and below and cost(own) <= cost(below) else below

    fields = cut(formula) or [_field(formula, shape)]
    return fields, cost(fields)


def is_constant_over(root: Expr, loop: int, run: int, extents: Shape) -> bool:
    """Whether the value is the same throughout each aligned `run` of steps of `loop`."""
    inner, point = len(extents), list(affine.loops(len(extents)))
    point[loop] = affine.loop(loop) * run + affine.loop(inner)
    indices = (index for index in indices_of(root) if loop in index.loops)
    return not any(
        inner in i.substitute(point).in_lowest_terms((*extents, run)).loops for i in indices
    )


def value_range(node: Expr) -> Range:
    """Bounds on an integer, read as signed. They are its type's where nothing more is known."""
    limits = np.iinfo(f"i{node.dtype.itemsize}")
    low, high = _range_of_op(node) or (limits.min, limits.max)
    return (low, high) if limits.min <= low and high <= limits.max else (limits.min, limits.max)


def _range_of_op(node: Expr) -> Range | None:
    match node:
        case Const(value) if node.dtype.kind == "i":
            return int(value), int(value)
        case Apply("arith.extui", (operand,)) if operand.dtype == BOOL:
            return 0, 1
        case Apply("arith.extui", (operand,)):
            low, high = value_range(operand)
            return (low, high) if low >= 0 else (0, 256**operand.dtype.itemsize - 1)
        case Apply("arith.extsi" | "arith.trunci", (operand,)) if operand.dtype != BOOL:
            return value_range(operand)
        case Apply(op, (left, right)) if left.dtype == node.dtype:
            return _combined(op, value_range(left), value_range(right), node.dtype.itemsize)
    return None


def _combined(op: str, left: Range, right: Range, size: int) -> Range | None:
    (a, b), (c, d) = left, right
    is_shift = c == d and 0 <= c < 8 * size
    match op:
        case "arith.addi":
            return a + c, b + d
        case "arith.subi":
            return a - d, b - c
        case "arith.andi" if a >= 0 or c >= 0:
            return 0, min(high for low, high in (left, right) if low >= 0)
        case "arith.ori" | "arith.xori" if a >= 0 and c >= 0:
            return 0, (1 << max(b, d).bit_length()) - 1
        case "arith.shli" if is_shift:
            return a << c, b << c
        case "arith.shrsi" if is_shift:
            return a >> c, b >> c
        case "arith.shrui" if is_shift:
            return (a >> c, b >> c) if a >= 0 else (0, 256**size - 1 >> c)
    return None


def _reads_memory(node: Expr) -> bool:
    return any(isinstance(each, Load) for each in walk(node))


def _field(node: Expr, shape: Shape) -> Field:
    run = _longest_run(node, shape)
    if node.dtype.kind == "f":
        return Field(node, 8 * node.dtype.itemsize, run)
    low, high = value_range(node)
    bits = next(n for n in (1, 2, 4, 8, 16, 32, 64) if high - low < 1 << n)
    if low < 0 and -(1 << bits - 1) <= low and high < 1 << bits - 1:
        return Field(node, bits, run, is_signed=True)
    return Field(node, bits, run, offset=0 if low >= 0 and high < 1 << bits else low)


def _longest_run(node: Expr, shape: Shape) -> int:
    indices = [index for index in indices_of(node) if DEPTH in index.loops]
    if any(index.factor(DEPTH) for index in indices):
        return 1
    divisors = {division.divisor for index in indices for division in index.divisions}
    runs = {shape[DEPTH], *divisors, *(1 << n for n in range(9))}
    fitting = (run for run in sorted(runs, reverse=True) if run <= shape[DEPTH])
    return next((run for run in fitting if is_constant_over(node, DEPTH, run, shape)), 1)
