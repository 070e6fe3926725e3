"""Scalar expressions: the bodies of linalg ops as immutable Python values.

Operators pick the arith op from the operands' type, so `a / b` is divf, divsi or divui.
A Python number or an open extent beside an expression takes that expression's type.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from stepwell.dialects.builtin import BOOL, INT64, DType
from stepwell.dialects.extents import Symbolic
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.formats import is_narrow

# The predicates of arith.cmpf and arith.cmpi, in the order of MLIR's enums.
FLOAT_PREDICATES = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)
INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")

# The arith op for floats, for signed integers, and for unsigned integers and booleans.
_ARITHMETIC = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
}
_COMPARISONS = {
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
    "lt": ("olt", "slt", "ult"),
    "le": ("ole", "sle", "ule"),
    "gt": ("ogt", "sgt", "ugt"),
    "ge": ("oge", "sge", "uge"),
}


class Expr:
    """A node of a scalar expression. Leaves compare by content, other nodes by identity."""

    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return self

    @property
    def own_indices(self) -> tuple[Affine, ...]:
        """The affine expressions that this node holds, apart from those of its children."""
        return ()

    def with_loops(self, rewrite_index: Callable[[Affine], Affine]) -> Expr:
        """This node with its own affine expressions rewritten; see `map_indices`."""
        return self

    def __add__(self, other: Operand) -> Expr:
        return arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return arithmetic("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return arithmetic("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return arithmetic("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return arithmetic("div", other, self)

    def __neg__(self) -> Expr:
        return apply("arith.negf", self) if self.dtype.kind == "f" else 0 - self

    def __lt__(self, other: Operand) -> Expr:
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return compare("gt", self, other)

    def __ge__(self, other: Operand) -> Expr:
        return compare("ge", self, other)

    def __and__(self, other: Operand) -> Expr:
        return apply("arith.andi", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("arith.ori", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("arith.xori", self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return apply("arith.shli", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        """The amount must be less than the type's width, as for `<<`."""
        return apply("arith.shrsi" if self.dtype.kind == "i" else "arith.shrui", self, other)

    def __invert__(self) -> Expr:
        return self ^ Const((~np.zeros((), self.dtype)).item(), self.dtype)


Operand: TypeAlias = Expr | float


@dataclass(frozen=True)
class Const(Expr):
    """A literal. It compares by its bits, so NaN equals NaN and 0.0 differs from -0.0."""

    value: float = field(compare=False)
    dtype: DType
    bits: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            rounded = np.array(self.value).astype(self.dtype)
        object.__setattr__(self, "value", rounded.item())
        object.__setattr__(self, "bits", rounded.tobytes())


@dataclass(frozen=True)
class Index(Expr):
    """An affine function of the loop variables, as an int64."""

    affine: Affine
    dtype: DType = INT64

    @property
    def own_indices(self) -> tuple[Affine, ...]:
        return (self.affine,)

    def __hash__(self) -> int:
        return hash(self.affine)

    def with_loops(self, rewrite_index: Callable[[Affine], Affine]) -> Expr:
        return Index(rewrite_index(self.affine))


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """An op of the arith or math dialect."""

    op: str
    operands: tuple[Expr, ...]
    dtype: DType
    predicate: str | None = None

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return replace(self, operands=children)


def number(value: float, dtype: DType) -> Expr:
    """A literal, or the value of an open extent."""
    if isinstance(value, Symbolic):
        return convert(Index(Affine.of(value)), dtype)
    return Const(value, dtype)


def apply(op: str, *operands: Operand) -> Expr:
    """Any op whose operands and result share one type, such as `apply("math.exp", x)`."""
    typed = _typed(*operands)
    return Apply(op, typed, _computable(typed[0].dtype))


def arithmetic_op(kind: str, dtype: DType) -> str:
    """The name of the arith op that does add, sub, mul, div, rem, max or min on `dtype`."""
    return f"arith.{_ARITHMETIC[kind][_family(dtype)]}"


def arithmetic(kind: str, left: Operand, right: Operand) -> Expr:
    typed = _typed(left, right)
    return apply(arithmetic_op(kind, typed[0].dtype), *typed)


def compare(relation: str, left: Operand, right: Operand) -> Expr:
    """eq, ne, lt, le, gt or ge. Only ne holds for a NaN."""
    typed = _typed(left, right)
    op = "arith.cmpf" if typed[0].dtype.kind == "f" else "arith.cmpi"
    return Apply(op, typed, BOOL, _COMPARISONS[relation][_family(typed[0].dtype)])


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    typed = _typed(if_true, if_false)
    return Apply("arith.select", (condition, *typed), typed[0].dtype)


def maximum(left: Operand, right: Operand) -> Expr:
    """A NaN in either operand is passed on."""
    return arithmetic("max", left, right)


def minimum(left: Operand, right: Operand) -> Expr:
    return arithmetic("min", left, right)


def at_least(value: Expr, bound: Operand) -> Expr:
    """Like `maximum`, but one instruction, since only a NaN in `value` is passed on."""
    return select(value < bound, bound, value)


def at_most(value: Expr, bound: Operand) -> Expr:
    return select(value > bound, bound, value)


def decay(x: Expr) -> Expr:
    """exp(-|x|). The spelling shows passes a result of at most 1, which is cheaper to compute."""
    return apply("math.exp", -apply("math.absf", x))


def decay_argument(node: Expr) -> Expr | None:
    """The -|x| of a `decay`."""
    match node:
        case Apply("math.exp", (Apply("arith.negf", (Apply("math.absf"),)) as argument,)):
            return argument
    return None


def convert(value: Expr, dtype: DType) -> Expr:
    """A C-style conversion between types that are not narrow.

    A float beyond an integer's range stays defined. It saturates at the limits of 32-bit and
    64-bit integers, and NaN becomes 0. Narrower integers are reached through int32, and wrap.
    """
    source = _computable(value.dtype)
    if source == _computable(dtype):
        return value
    if dtype == BOOL:
        return compare("ne", value, 0)
    if source.kind == "f" and dtype.kind != "f":
        return convert(_to_integer(value, dtype if dtype.itemsize >= 4 else np.dtype("i4")), dtype)
    signed = source.kind == "i"
    if source.kind == "f":
        op = "extf" if dtype.itemsize > source.itemsize else "truncf"
    elif dtype.kind == "f":
        op = "sitofp" if signed else "uitofp"
    elif source == BOOL or dtype.itemsize > source.itemsize:
        op = "extsi" if signed else "extui"
    else:
        op = "trunci" if dtype.itemsize < source.itemsize else "bitcast"
    return Apply(f"arith.{op}", (value,), dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """The same bits, as another type of the same size."""
    if isinstance(value, Const) and dtype.kind == "i":
        return Const(np.frombuffer(value.bits, dtype).item(), dtype)
    return value if value.dtype == dtype else Apply("arith.bitcast", (value,), dtype)


def _to_integer(value: Expr, dtype: DType) -> Expr:
    """LLVM's conversion is poison out of range, so those values never reach its result."""
    limits = np.iinfo(dtype)
    converted = Apply("arith.fptosi" if dtype.kind == "i" else "arith.fptoui", (value,), dtype)
    low = select(value <= float(limits.min), Const(limits.min, dtype), 0)
    inside = select(value > float(limits.min), converted, low)
    return select(value >= float(limits.max + 1), limits.max, inside)


def walk(root: Expr) -> Iterator[Expr]:
    """Each distinct node once, children first."""
    seen: set[Expr] = set()
    stack = [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            if children := node.children:
                stack.append((node, True))
                stack += [(child, False) for child in reversed(children)]
            else:
                yield node


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to each node, children first, keeping shared nodes shared."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        children = tuple([done[child] for child in node.children])
        done[node] = rule(node if children == node.children else node.with_children(children))
    return done[root]


def map_indices(root: Expr, rewrite_index: Callable[[Affine], Affine]) -> Expr:
    """Rewrite every affine expression in `root`."""
    return rewrite(root, lambda node: node.with_loops(rewrite_index))


def indices_of(root: Expr) -> list[Affine]:
    """Every affine expression in `root`."""
    return [index for node in walk(root) for index in node.own_indices]


def loops_of(root: Expr) -> frozenset[int]:
    return frozenset().union(*(index.loops for index in indices_of(root)))


def _family(dtype: DType) -> int:
    return {"f": 0, "i": 1}.get(_computable(dtype).kind, 2)


def _computable(dtype: DType) -> DType:
    if is_narrow(dtype):
        raise TypeError(f"{dtype} is only stored: cast it to a wider type to compute with it")
    return dtype


def _typed(*operands: Operand) -> tuple[Expr, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(each if isinstance(each, Expr) else number(each, dtype) for each in operands)
