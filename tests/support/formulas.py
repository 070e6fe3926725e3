"""Random formulas, each as an open extent and as a function of plain integers."""

import itertools
import operator

from stepwell.dialects import extents

NAMES = "a", "b", "c"
SYMBOLS = {name: extents.symbol(name, 5 + n) for n, name in enumerate(NAMES)}
_NUMBERS = [-7, -2, -1, 0, 1, 1, 2, 2, 3, 4, 6, 16]


def _quotient(top, bottom):
    """Of extents and of integers alike."""
    return top // extents.most(1, bottom)


def _remainder(top, bottom):
    return top % extents.most(1, bottom)


def _if_negative(test, then, otherwise):
    return then if test < 0 else otherwise


# Each has its count of operands, and what it is for extents and for integers.
_OPERATIONS = [
    *[(2, each, each) for each in (operator.add, operator.add, operator.sub, operator.mul)],
    *[(2, each, each) for each in (_quotient, _quotient, _remainder)],
    *[(2, extents.least, min), (2, extents.most, max)],
    (3, extents.if_negative, _if_negative),
]


def formula(random, depth, numbers=_NUMBERS):
    if not depth or random.random() < 0.1:
        leaf = random.choice([*NAMES, *NAMES[:2], *random.choices(numbers, k=3)])
        return SYMBOLS.get(leaf, leaf), lambda sizes: sizes.get(leaf, leaf)
    count, on_extents, on_integers = random.choice(_OPERATIONS)
    parts = [formula(random, depth - 1, numbers) for _ in range(count)]
    if random.random() < 0.4:
        number = random.choice(numbers)
        parts[-1] = number, lambda _: number
    extent = on_extents(*(part for part, _ in parts))
    return extent, lambda sizes: on_integers(*(value(sizes) for _, value in parts))


def samples(random, count, sizes=(0, 1, 2, 3, 5, 8, 15, 16, 17, 1000)):
    """They include each corner of 0 and 1."""
    drawn = [random.choices(sizes, k=len(NAMES)) for _ in range(count)]
    corners = itertools.product((0, 1), repeat=len(NAMES))
    return [dict(zip(NAMES, each, strict=True)) for each in (*corners, *drawn)]
