"""Affine index expressions, kept in one canonical form so that equal ones compare equal."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from mlir import ir


@dataclass(frozen=True, slots=True)
class Division:
    """The quotient or the remainder of an expression and a positive constant."""

    kind: Literal["floordiv", "mod"]
    numerator: Affine
    divisor: int

    def __hash__(self) -> int:
        return hash((self.numerator, self.divisor))

    def of(self, numerator: Affine) -> Affine:
        """The same division of another numerator."""
        return numerator // self.divisor if self.kind == "floordiv" else numerator % self.divisor

    def __str__(self) -> str:
        return f"(({self.numerator}) {self.kind} {self.divisor})"


Atom: TypeAlias = int | Division  # an int is the number of a loop


@dataclass(frozen=True, slots=True)
class Affine:
    """A constant plus multiples of loop variables, and of divisions of such sums."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0
    _hash: int = field(default=0, init=False, repr=False, compare=False)

    def __hash__(self) -> int:
        """Kept, since builders look up every index, and each part of it."""
        if not self._hash:
            object.__setattr__(self, "_hash", hash((self.terms, self.constant)))
        return self._hash

    @staticmethod
    def of(value: Affine | int) -> Affine:
        return value if isinstance(value, Affine) else Affine((), int(value))

    @staticmethod
    def sum(scaled: Iterable[tuple[Affine, int]], constant: int = 0) -> Affine:
        """`constant` plus each expression times its factor."""
        factors: dict[Atom, int] = {}
        for expression, scale in scaled:
            constant += expression.constant * scale
            for atom, factor in expression.terms:
                factors[atom] = factors.get(atom, 0) + factor * scale
        terms = [(atom, int(factor)) for atom, factor in factors.items() if factor]
        if len(terms) > 1:
            terms.sort(key=_term_order)
        return Affine(tuple(terms), int(constant))

    def __add__(self, other: Affine | int) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.terms, self.constant + int(other))
        if self.terms and other.terms:
            return Affine.sum([(self, 1), (other, 1)])
        return Affine(self.terms or other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        if not (factor := int(factor)):
            return Affine()
        return Affine(tuple([(atom, n * factor) for atom, n in self.terms]), self.constant * factor)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __rsub__(self, other: int) -> Affine:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, divisor: int) -> Affine:
        whole, rest = self._divide_out(divisor)
        return whole + _atom(Division("floordiv", rest, int(divisor))) if rest.terms else whole

    def __mod__(self, divisor: int) -> Affine:
        _, rest = self._divide_out(divisor)
        match rest.terms, rest.constant:
            case (), _:
                return rest
            case ((Division("mod", numerator, outer), 1),), 0 if outer % divisor == 0:
                return numerator % divisor
        return _atom(Division("mod", rest, int(divisor)))

    def _divide_out(self, divisor: int) -> tuple[Affine, Affine]:
        """`whole` and `rest`, such that this expression is `whole * divisor + rest`."""
        divisor = int(divisor)
        whole = tuple((a, factor // divisor) for a, factor in self.terms if factor % divisor == 0)
        rest = tuple((a, factor) for a, factor in self.terms if factor % divisor)
        return Affine(whole, self.constant // divisor), Affine(rest, self.constant % divisor)

    @property
    def bare_loop(self) -> int | None:
        """The loop, if this expression is that loop's variable and nothing else."""
        if self.constant or len(self.terms) != 1:
            return None
        atom, factor = self.terms[0]
        return atom if factor == 1 and isinstance(atom, int) else None

    @property
    def loops(self) -> frozenset[int]:
        """Every loop that this expression depends on."""
        found = set[int]()
        for atom, _ in self.terms:
            found.update((atom,) if isinstance(atom, int) else atom.numerator.loops)
        return frozenset(found)

    @property
    def divisions(self) -> list[Division]:
        """Every division, nested ones included."""
        outer = [atom for atom, _ in self.terms if isinstance(atom, Division)]
        return outer + [inner for atom in outer for inner in atom.numerator.divisions]

    @property
    def common_factor(self) -> int:
        """A number that divides every value. 0 where the expression is 0."""
        return math.gcd(self.constant, *(factor for _, factor in self.terms))

    def is_aligned(self, loop_number: int, width: int) -> bool:
        """Whether each `width` steps of the loop give consecutive values from a multiple of it."""
        rest = self - loop(loop_number)
        return loop_number not in rest.loops and rest.common_factor % width == 0

    def factor(self, loop_number: int) -> int:
        """What multiplies a loop's variable, outside any division."""
        for atom, factor in self.terms:  # not a generator: choosing a tile asks very often
            if atom == loop_number:
                return factor
        return 0

    def substitute(self, values: Sequence[Affine]) -> Affine:
        """This expression with `values[n]` in place of loop n."""
        if (number := self.bare_loop) is not None:
            return values[number]
        scaled = [
            (values[a] if isinstance(a, int) else a.of(a.numerator.substitute(values)), factor)
            for a, factor in self.terms
        ]
        return Affine.sum(scaled, self.constant) if scaled else self

    def bounds(self, extents: Sequence[int]) -> tuple[int, int]:
        """Inclusive bounds on the value while each loop n runs through `range(extents[n])`."""
        low = high = self.constant
        for atom, factor in self.terms:
            ends = [end * factor for end in _atom_bounds(atom, extents)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def simplify(self, extents: Sequence[int]) -> Affine:
        """Drop the divisions whose quotient never changes within `extents`."""

        def simplified(atom: Atom) -> Affine:
            if isinstance(atom, int):
                return _atom(atom)
            whole, rest = atom.numerator.simplify(extents)._divide_out(atom.divisor)
            low, high = (end // atom.divisor for end in rest.bounds(extents))
            if low != high:
                return atom.of(whole * atom.divisor + rest)
            return whole + low if atom.kind == "floordiv" else rest - low * atom.divisor

        if all(isinstance(atom, int) for atom, _ in self.terms):
            return self
        return Affine.sum([(simplified(atom), n) for atom, n in self.terms], self.constant)

    def __str__(self) -> str:
        parts = [
            (f"d{atom}" if isinstance(atom, int) else str(atom)) + f" * {factor}" * (factor != 1)
            for atom, factor in self.terms
        ]
        return " + ".join([*parts, str(self.constant)] if self.constant or not parts else parts)


@functools.cache
def loop(number: int) -> Affine:
    """The variable of one loop."""
    return _atom(number)


@functools.cache
def loops(count: int, first: int = 0) -> tuple[Affine, ...]:
    return tuple(loop(number) for number in range(first, first + count))


def linearize(indices: Sequence[Affine], strides: Sequence[int]) -> Affine:
    return Affine.sum(zip(indices, strides, strict=True))


def delinearize(position: Affine, extents: Sequence[int]) -> list[Affine]:
    """The row-major coordinates of `position`.

    Remainders are spelled as differences, so that they cancel when linearised again.
    """
    coordinates = []
    for extent in reversed(extents[1:]):
        quotient = position // extent
        coordinates.append(position - quotient * extent)
        position = quotient
    return [position, *reversed(coordinates)] if extents else []


def map_attribute(loop_count: int, results: Sequence[Affine]) -> ir.Attribute:
    variables = ", ".join(f"d{number}" for number in range(loop_count))
    return ir.Attribute.parse(f"affine_map<({variables}) -> ({', '.join(map(str, results))})>")


def read_map(attribute: ir.Attribute) -> tuple[Affine, ...] | None:
    """The results of an affine map; None where it has symbols or is not quasi-affine."""
    return _read_text(str(attribute))


@functools.lru_cache(maxsize=4096)
def _read_text(text: str) -> tuple[Affine, ...] | None:
    """A model has few distinct maps, and each pass reads them all again."""
    try:
        return tuple(map(_read, ir.AffineMapAttr(ir.Attribute.parse(text)).value.results))
    except _NotAffineError:
        return None


class _NotAffineError(Exception):
    pass


def _read(expression: ir.AffineExpr) -> Affine:
    if isinstance(expression, ir.AffineDimExpr):
        return loop(expression.position)
    if isinstance(expression, ir.AffineConstantExpr):
        return Affine.of(expression.value)
    if isinstance(expression, ir.AffineSymbolExpr):
        raise _NotAffineError
    left, right = _read(expression.lhs), _read(expression.rhs)
    if isinstance(expression, ir.AffineAddExpr):
        return left + right
    if right.terms:
        raise _NotAffineError
    if isinstance(expression, ir.AffineMulExpr):
        return left * right.constant
    if right.constant <= 0:
        raise _NotAffineError
    if isinstance(expression, ir.AffineModExpr):
        return left % right.constant
    rounding = right.constant - 1 if isinstance(expression, ir.AffineCeilDivExpr) else 0
    return (left + rounding) // right.constant


def _atom(atom: Atom) -> Affine:
    return Affine(((atom, 1),))


def _term_order(term: tuple[Atom, int]) -> tuple[int, str]:
    atom = term[0]
    return (atom, "") if isinstance(atom, int) else (-1, str(atom))


def _atom_bounds(atom: Atom, extents: Sequence[int]) -> tuple[int, int]:
    if isinstance(atom, int):
        return 0, extents[atom] - 1
    low, high = atom.numerator.bounds(extents)
    if atom.kind == "floordiv":
        return low // atom.divisor, high // atom.divisor
    if low // atom.divisor == high // atom.divisor:
        return low % atom.divisor, high % atom.divisor
    return 0, atom.divisor - 1


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
