"""Open extents against plain integers."""

import random

import pytest

from stepwell.dialects import extents
from stepwell.dialects.extents import Condition, OpenExtentError, bound
from stepwell.dialects.onnx.conversion.constraints import Constraints
from stepwell.runtime.errors import ModelError
from support.formulas import SYMBOLS, formula, samples
from support.sweeps import seeds

A, B, C = SYMBOLS.values()


def drawn(seed, count=60, depth=3):
    source = random.Random(seed)
    return [formula(source, depth) for _ in range(count)], samples(source, 12)


def holds(truth, sizes):
    return bound(truth.margin, sizes) >= 0 if isinstance(truth, Condition) else truth


@seeds(3)
def test_a_formula_has_its_value_and_stays_within_its_bounds(seed):
    formulas, calls = drawn(seed)
    for extent, value in formulas:
        low, high = extents.lower_bound(extent), extents.upper_bound(extent)
        assert extents.hint(extent) == value({n: extents.hint(s) for n, s in SYMBOLS.items()})
        for sizes in calls:
            assert low <= bound(extent, sizes) == value(sizes) <= high, (extent, sizes)


@seeds(2)
def test_symbols_may_be_bound_one_at_a_time_and_to_formulas(seed):
    formulas, calls = drawn(seed, 40)
    for extent, value in formulas:
        shifted = bound(extent, {"a": 2 * B + 1})
        for sizes in calls[5:]:
            assert bound(bound(extent, {"b": sizes["b"]}), sizes) == value(sizes), (extent, sizes)
            assert bound(shifted, sizes) == value(sizes | {"a": 2 * sizes["b"] + 1}), extent


@seeds(2)
def test_a_formula_is_spelled_and_parsed_back(seed):
    for extent, _ in drawn(seed)[0]:
        assert extents.parse(extents.spell(extent)) == extent


@seeds(2)
def test_a_comparison_holds_just_where_it_does_for_integers(seed):
    formulas, calls = drawn(seed, depth=2)
    for (x, of_x), (y, of_y) in zip(formulas[::2], formulas[1::2], strict=True):
        truths = x < y, extents.equal(x, y), extents.negated(x <= y), (x >= 2) | (y > x) & (y < 9)
        for sizes in calls:
            m, n = of_x(sizes), of_y(sizes)
            expected = [m < n, m == n, m > n, m >= 2 or m < n < 9]
            assert [holds(each, sizes) for each in truths] == expected, (x, y, sizes)


@seeds(2)
def test_what_follows_from_requirements_holds_in_each_call_that_meets_them(seed):
    formulas, calls = drawn(seed, depth=2)
    for first in range(0, len(formulas), 6):
        known, group = Constraints(), [extent for extent, _ in formulas[first : first + 6]]
        required = [each for each in (group[0] >= 1, group[1] > 3) if isinstance(each, Condition)]
        for each in required:
            known.add(each)
        proven = [c for x in group for c in (x >= 1, x >= group[0], x > 2) if known.proves(c)]
        for sizes in (each for each in calls if all(holds(c, each) for c in required)):
            assert all(holds(each, sizes) for each in proven), (required, proven, sizes)


@seeds(1)
def test_a_product_divides_exactly_where_its_divisor_is_positive(seed):
    formulas, calls = drawn(seed, depth=2)
    for (x, of_x), (y, of_y) in zip(formulas[::2], formulas[1::2], strict=True):
        for sizes in (each for each in calls if of_y(each) > 0):
            assert bound(extents.floordiv(x * y, y), sizes) == of_x(sizes), (x, y, sizes)


def test_what_is_provable():
    assert extents.least(A, 4) <= A <= extents.most(A, B)
    assert A // 2 * 2 <= A < (A + 2) // 2 * 2
    assert (A // 2) // 3 == A // 6 and (4 * A + 2) // 2 == 2 * A + 1
    assert not any(map(extents.provably, [A > 0, A * B >= A, extents.broadcast(A, B) >= A]))


@pytest.mark.parametrize("use", [bool, int, float, range, lambda n: bool(n > 1), lambda n: n / 2])
def test_what_needs_a_number_is_refused(use):
    with pytest.raises(OpenExtentError):
        use(A + C)


@pytest.mark.parametrize("text", ["", "a", "a~1 +", "a~1 ** 2", "min(a~1)", "abs(a~1, 2)", "1.5"])
def test_text_that_is_no_extent_is_refused(text):
    with pytest.raises(ModelError, match="is not an extent"):
        extents.parse(text)
