"""Affine expressions against plain integer arithmetic."""

import itertools

import numpy as np

from stepwell.dialects.builtin import new_context
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine
from support.sweeps import pick, seeds

EXTENTS = (5, 12, 1)
POINTS = np.array(list(itertools.product(*map(range, EXTENTS))))


def random_expression(generator, depth=4):
    """An expression, and its value at each point."""
    if depth == 0:
        number = int(generator.integers(len(EXTENTS)))
        return affine.loop(number), POINTS[:, number]
    (left, lefts), (right, rights) = (random_expression(generator, depth - 1) for _ in range(2))
    n = int(generator.integers(1, 9))
    step = pick(
        generator,
        [
            lambda a, b: a + b,
            lambda a, b: a * n - b,
            lambda a, b: (a - n) // n,
            lambda a, b: (a + b) % n,
            lambda a, b: n - a,
        ],
    )
    return step(left, right), step(lefts, rights)


def values(expression):
    return [expression.substitute(list(map(Affine.of, point))).constant for point in POINTS]


@seeds(40)
def test_values_survive_building_simplifying_and_printing(seed):
    expression, expected = random_expression(np.random.default_rng(seed))
    with new_context():
        (parsed,) = affine.read_map(affine.map_attribute(len(EXTENTS), [expression]))
    for form in expression, expression.simplify(EXTENTS), parsed:
        low, high = form.bounds(EXTENTS)
        assert values(form) == expected.tolist()
        assert low <= expected.min() <= expected.max() <= high


def test_delinearizing_and_linearizing_cancel():
    position = affine.loop(0)
    assert affine.linearize(affine.delinearize(position, (3, 4, 5)), (20, 5, 1)) == position
