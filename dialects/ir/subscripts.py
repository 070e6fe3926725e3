"""Arithmetic on subscripts that are computed from data."""

from collections.abc import Callable

from stepwell.dialects.scalar import Expr, Operand, arithmetic, at_least, at_most, select


def clamped(index: Expr, extent: int) -> Expr:
    """The nearest index from 0 to `extent` - 1."""
    return at_most(at_least(index, 0), extent - 1)


def floor_mod(index: Expr, period: int) -> Expr:
    rest = arithmetic("rem", index, period)
    return select(rest < 0, rest + period, rest)


def last_where(holds: Callable[[Expr], Expr], low: Expr, high: Operand, reach: int) -> Expr:
    """By binary search, the last integer from `low` to `high` up to which `holds` is true.

    It is taken to hold at `low`, and is asked only about the range. `reach` bounds `high - low`.
    """
    for bit in reversed(range(reach.bit_length())):
        further = at_most(low + (1 << bit), high)
        low = select(holds(further), further, low)
    return low
