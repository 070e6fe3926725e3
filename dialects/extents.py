"""Extents that only a call can tell: polynomials over symbols, in one canonical form.

Code that must decide something about one says which it means: `hint` where only speed is at
stake, `provably` where a shortcut must be right, or `node.require` where the model demands it.
Anything else that needs a number raises `OpenExtentError`. `==` compares formulas, so it misses
extents that are equal only in some calls.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from stepwell.runtime.errors import ModelError, UnsupportedError

# A Symbolic stands wherever an int does, so a type checker is told that it is one.
Extent: TypeAlias = int
if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


class OpenExtentError(UnsupportedError):
    """Code that needs a number was given an extent that only a call can tell."""


@dataclass(frozen=True)
class Symbol:
    """A size from 0 up. It is spelled with its hint, as in `batch~1`."""

    name: str
    typical: int

    @functools.cached_property
    def text(self) -> str:
        return f"{self.name}~{self.typical}"


@dataclass(frozen=True)
class Call:
    """One of `FUNCTIONS`, where it does not simplify."""

    function: str
    operands: tuple[Extent, ...] = field(compare=False)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", f"{self.function}({', '.join(map(spell, self.operands))})")


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


_ALIVE: MutableMapping[str, Extent] = weakref.WeakValueDictionary()  # these need no parsing


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Symbolic, Any], Any]:
    """An index or a scalar expression beside an extent does the arithmetic itself."""
    function = functools.lru_cache(maxsize=2048)(function)  # a model has few distinct extents

    def method(self: Symbolic, other: Any) -> Any:
        if type(other) in (int, Symbolic):
            return function(self, other)
        if isinstance(other, float | np.floating):
            self._refuse()
        is_extent = isinstance(other, int | np.integer)
        return function(self, int(other)) if is_extent else NotImplemented

    return method


class Symbolic(_Number):
    """Never a constant: arithmetic gives an int wherever it can."""

    def __init__(self, terms: Iterable[Term]) -> None:
        self.terms = tuple(sorted(terms, key=_term_order))
        self.text = " + ".join(map(_term_text, self.terms)).replace("+ -", "- ")
        _ALIVE[self.text] = self

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = [atom for monomial, _ in self.terms for atom in monomial]
        inner = (symbols_of(*each.operands) for each in atoms if isinstance(each, Call))
        return frozenset(each for each in atoms if isinstance(each, Symbol)).union(*inner)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return re.sub(r"~\d+", "", self.text)

    def __format__(self, _: str) -> str:
        return repr(self)

    def __neg__(self) -> Extent:
        return Symbolic((monomial, -factor) for monomial, factor in self.terms)

    __add__ = __radd__ = _arithmetic(lambda a, b: _sum([*terms_of(a), *terms_of(b)]))
    __mul__ = __rmul__ = _arithmetic(lambda a, b: _product(a, b))
    __sub__ = _arithmetic(lambda a, b: a + -b)
    __rsub__ = _arithmetic(lambda a, b: b + -a)
    __floordiv__ = _arithmetic(lambda a, b: floordiv(a, b))
    __rfloordiv__ = _arithmetic(lambda a, b: floordiv(b, a))
    __mod__ = _arithmetic(lambda a, b: a - floordiv(a, b) * b)
    __rmod__ = _arithmetic(lambda a, b: b - floordiv(b, a) * a)
    __ge__ = _arithmetic(lambda a, b: not_negative(a - b))
    __gt__ = _arithmetic(lambda a, b: not_negative(a - b - 1))
    __le__ = _arithmetic(lambda a, b: not_negative(b - a))
    __lt__ = _arithmetic(lambda a, b: not_negative(b - a - 1))

    def _refuse(self, *_: object) -> NoReturn:
        raise OpenExtentError(f"a number is needed for the open extent {self}")

    __bool__ = __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = _refuse
    bit_length = _refuse


@dataclass(frozen=True)
class Condition:
    """A comparison that only a call can settle. It holds where `margin` is not negative."""

    margin: Extent

    def __and__(self, other: Truth) -> Truth:
        if isinstance(other, Condition):
            return not_negative(least(self.margin, other.margin))
        return self if other else False

    def __or__(self, other: Truth) -> Truth:
        if isinstance(other, Condition):
            return not_negative(most(self.margin, other.margin))
        return True if other else self

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> NoReturn:
        raise OpenExtentError(f"only a call can tell whether {self.margin} is below 0")


Truth: TypeAlias = bool | Condition


# Making them


def symbol(name: str, typical: int) -> Extent:
    return _of_atom(Symbol(name, typical))


def as_extent(value: Any) -> Extent:
    """NumPy's integers become Python's."""
    return value if type(value) in (int, Symbolic) else int(value)


def least(*extents: Extent) -> Extent:
    return _extreme("min", extents, operator.le) if is_open(*extents) else min(extents)


def most(*extents: Extent) -> Extent:
    return _extreme("max", extents, operator.ge) if is_open(*extents) else max(extents)


def broadcast(*extents: Extent) -> Extent:
    """The one that is not 1, of extents that are known to broadcast."""
    distinct = {each for e in extents for each in operands_of("broadcast", e)} - {1}
    numbers = [each for each in distinct if not isinstance(each, Symbolic)]
    return min(numbers) if numbers else _call("broadcast", distinct or {1})


def floordiv(numerator: Extent, divisor: Extent) -> Extent:
    """A divisor below 1 never traps, but gives no particular number: `n * m // m` is always n."""
    if isinstance(divisor, Symbolic):
        exact = exact_quotient(numerator, divisor)
        return _of_atom(Call("floordiv", (numerator, divisor))) if exact is None else exact
    if not isinstance(numerator, Symbolic) or divisor <= 1:
        return numerator if divisor <= 1 else numerator // divisor
    whole = _sum((m, n // divisor) for m, n in numerator.terms if not m or n % divisor == 0)
    return whole + _reduced_quotient(numerator - whole * divisor, divisor)


def if_negative(test: Extent, then: Extent, otherwise: Extent) -> Extent:
    return otherwise + (then - otherwise) * least(1, most(0, -test))


def exact_quotient(numerator: Extent, divisor: Extent) -> Extent | None:
    """By long division. None where that leaves a remainder."""
    (leading, factor), quotient = terms_of(divisor)[0], 0
    while numerator != 0:
        monomial, coefficient = terms_of(numerator)[0]
        rest = Counter(monomial)
        rest.subtract(leading)
        if not factor or coefficient % factor or min(rest.values(), default=0) < 0:
            return None
        step = _sum([(tuple(rest.elements()), coefficient // factor)])
        quotient, numerator = quotient + step, numerator - step * divisor
    return quotient


FUNCTIONS: dict[str, Callable[..., Extent]] = {
    "floordiv": floordiv,
    "min": least,
    "max": most,
    "broadcast": broadcast,
}


# Asking about them


def all_of(conditions: Iterable[Truth]) -> Truth:
    return functools.reduce(operator.and_, conditions, True)


def is_open(*extents: Extent) -> bool:
    return Symbolic in map(type, extents)


def hint(extent: Extent) -> int:
    """Its value at the typical sizes. A choice made by it can be slow, but never wrong."""
    return _hint(extent) if isinstance(extent, Symbolic) else extent


def provably(condition: Truth) -> bool:
    """Whether it holds at every size."""
    return not isinstance(condition, Condition) and bool(condition)


def exceeds_one(extent: Extent) -> bool:
    """Whether it may."""
    return isinstance(extent, Symbolic) or extent > 1


def equal(left: Extent, right: Extent) -> Truth:
    return left == right or (left >= right) & (left <= right)


def not_negative(margin: Extent) -> Truth:
    if lower_bound(margin) >= 0:
        return True
    return False if upper_bound(margin) < 0 else Condition(margin)


def negated(condition: Truth) -> Truth:
    return Condition(-1 - condition.margin) if isinstance(condition, Condition) else not condition


def lower_bound(extent: Extent) -> float:
    """An int, or minus infinity."""
    return _lower_bound(extent, _DEEPEST_PROOF) if isinstance(extent, Symbolic) else extent


def upper_bound(extent: Extent) -> float:
    return -lower_bound(-extent)


def terms_of(extent: Extent) -> tuple[Term, ...]:
    return extent.terms if isinstance(extent, Symbolic) else (((), extent),)


def symbols_of(*extents: Extent) -> frozenset[Symbol]:
    return frozenset().union(*(each.symbols for each in extents if isinstance(each, Symbolic)))


def bound(extent: Extent, values: Mapping[str, Extent]) -> Extent:
    """With `values` in place of the symbols that they name."""
    if not isinstance(extent, Symbolic):
        return extent

    def value(atom: Atom) -> Extent:
        if isinstance(atom, Symbol):
            return values[atom.name] if atom.name in values else _of_atom(atom)
        return FUNCTIONS[atom.function](*(bound(each, values) for each in atom.operands))

    return sum(math.prod(map(value, monomial), start=n) for monomial, n in extent.terms)


# As text


def spell(extent: Extent) -> str:
    return extent.text if isinstance(extent, Symbolic) else str(extent)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Extent:
    """The inverse of `spell`."""
    if (known := _ALIVE.get(text)) is not None:
        return known
    try:
        return _evaluate(ast.parse(re.sub(r"(\w+)~(\d+)", r"('\1',\2)", text), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        raise ModelError(f"{text!r} is not an extent, such as '2*batch~1 + 3'.") from None


_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def _evaluate(node: ast.expr) -> Extent:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Tuple([ast.Constant(str(name)), ast.Constant(int(typical))]):
            return symbol(name, typical)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return as_extent(_OPERATORS[type(op)](_evaluate(left), _evaluate(right)))
        case ast.Call(ast.Name(name), [_, _, *more] as operands) if name in FUNCTIONS:
            if name != "floordiv" or not more:
                return _of_atom(Call(name, tuple(map(_evaluate, operands))))
    raise ValueError


def _term_text(term: Term) -> str:
    monomial, factor = term
    if not monomial:
        return str(factor)
    return {1: "", -1: "-"}.get(factor, f"{factor}*") + "*".join(each.text for each in monomial)


def _term_order(term: Term) -> tuple[int, list[str]]:
    return -len(term[0]), [atom.text for atom in term[0]]


# Canonical forms


def _of_atom(atom: Atom) -> Extent:
    return Symbolic([((atom,), 1)])


def _sum(terms: Iterable[Term]) -> Extent:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [(monomial, factor) for monomial, factor in factors.items() if factor]
    return Symbolic(kept) if any(monomial for monomial, _ in kept) else factors.get((), 0)


def _product(left: Extent, right: Extent) -> Extent:
    return _sum(
        (tuple(sorted(first + second, key=lambda atom: atom.text)), m * n)
        for first, m in terms_of(left)
        for second, n in terms_of(right)
    )


def _call(function: str, operands: Iterable[Extent]) -> Extent:
    first, *rest = listed = tuple(sorted(operands, key=spell))
    return _of_atom(Call(function, listed)) if rest else first


def operands_of(function: str, extent: Extent) -> tuple[Extent, ...]:
    match terms_of(extent):
        case (((Call(own, operands),), 1),) if own == function:
            return operands
    return (extent,)


def _extreme(
    function: str, extents: Iterable[Extent], beats: Callable[[Extent, Extent], Truth]
) -> Extent:
    kept: list[Extent] = []
    for each in (operand for extent in extents for operand in operands_of(function, extent)):
        if not any(provably(beats(other, each)) for other in kept):
            kept = [*(other for other in kept if not provably(beats(each, other))), each]
    return _call(function, kept)


def _reduced_quotient(rest: Extent, divisor: int) -> Extent:
    """Of a sum none of whose terms the divisor divides."""
    if lower_bound(rest) >= 0 and upper_bound(rest) < divisor:
        return 0
    common = math.gcd(divisor, *(factor for monomial, factor in terms_of(rest) if monomial))
    if common > 1:
        return floordiv(_sum((m, n // common) for m, n in terms_of(rest)), divisor // common)
    for call, factor in _linear_calls(rest):
        if call.function == "floordiv" and factor == 1 and not is_open(inner := call.operands[1]):
            return floordiv(call.operands[0] + (rest - _of_atom(call)) * inner, divisor * inner)
    return _of_atom(Call("floordiv", (rest, divisor)))


def _linear_calls(extent: Extent) -> list[tuple[Call, int]]:
    return [(m[0], n) for m, n in terms_of(extent) if len(m) == 1 and isinstance(m[0], Call)]


# Bounds

_DEEPEST_PROOF = 5  # calls that are opened up, each of which may double the work


@functools.lru_cache(maxsize=4096)
def _hint(extent: Extent) -> int:
    return bound(extent, {each.name: each.typical for each in symbols_of(extent)})


@functools.lru_cache(maxsize=1 << 14)
def _lower_bound(extent: Extent, depth: int) -> float:
    """Intervals miss that terms cancel, as in `n - min(n, 4)`, so calls are opened up too."""
    plain = sum(_term_bounds(term)[0] for term in terms_of(extent))
    calls = [(call, n) for call, n in _linear_calls(extent) if _can_be_opened(call)]
    if not depth or not calls:
        return plain
    call, factor = max(calls, key=lambda each: len(each[0].text))
    rest = extent - _of_atom(call) * factor
    if call.function == "floordiv":
        numerator, divisor = call.operands
        scaled = rest * divisor + numerator * factor - max(0, factor) * (divisor - 1)
        low = _lower_bound(scaled, depth - 1)
        return plain if low == -math.inf else max(plain, -(-low // divisor))
    cases = [_lower_bound(rest + each * factor, depth - 1) for each in call.operands]
    is_at_least_each = call.function == ("max" if factor > 0 else "min")
    return max(plain, max(cases) if is_at_least_each else min(cases))


def _can_be_opened(call: Call) -> bool:
    return call.function != "floordiv" or not is_open(call.operands[1])


def _term_bounds(term: Term) -> tuple[float, float]:
    ends: list[float] = [term[1]]
    for atom in term[0]:
        ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in _atom_bounds(atom)]
    return min(ends), max(ends)


@functools.lru_cache(maxsize=4096)
def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return 0, math.inf
    lows, highs = ([end(each) for each in atom.operands] for end in (lower_bound, upper_bound))
    if atom.function == "broadcast":
        return 0, max(highs)
    if atom.function != "floordiv":
        pick = min if atom.function == "min" else max
        return pick(lows), pick(highs)
    if is_open(divisor := atom.operands[1]):
        return min(0, lows[0]), max(0, highs[0])
    low, high = (end if math.isinf(end) else end // divisor for end in (lows[0], highs[0]))
    return low, high
