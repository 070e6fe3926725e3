"""Histograms, the methods that read them, and the memory that calibration takes."""

import tracemalloc

import numpy as np
import pytest

import stepwell
from stepwell.tools.quantize.grids import round_weights, weight_scales
from stepwell.tools.quantize.histogram import Histogram
from stepwell.tools.quantize.ranges import choose_range
from support.models import graph

NORMAL = np.random.default_rng(0).standard_normal(200_000, np.float32)


def histogram_of(*batches):
    seen = Histogram()
    for batch in batches:
        seen.add(np.asarray(batch, np.float32))
    return seen


@pytest.mark.parametrize("order", [1, -1])
def test_a_histogram_is_numpys_in_any_order(order):
    batches = [NORMAL[:999] * factor for factor in (0, 1e-12, 0.01, 1, 70)] + [NORMAL[:0]]
    seen, values = histogram_of(*batches[::order]), np.concatenate(batches)
    np.testing.assert_array_equal(seen.counts, np.histogram(values[values != 0], seen.edges)[0])
    assert (seen.low, seen.high) == (values.min(), values.max())


def test_minmax_covers_everything_and_zero():
    assert choose_range(histogram_of([2, 5]), "minmax", 100) == (0, 5)
    assert choose_range(histogram_of([-2, -5]), "minmax", 100) == (-5, 0)


@pytest.mark.parametrize("percentile", [99, 99.9, 100])
def test_percentile_is_numpys_to_within_a_bin(percentile):
    found = choose_range(histogram_of(NORMAL), "percentile", percentile)
    assert found == pytest.approx(np.percentile(NORMAL, [100 - percentile, percentile]), abs=0.01)


def test_entropy_drops_an_outlier_but_not_the_edge_of_an_even_spread():
    low, high = choose_range(histogram_of(NORMAL, [60]), "entropy", 100)
    assert -5 < low < -3 and 3 < high < 8
    even = np.random.default_rng(0).uniform(0, 3, 200_000)
    assert choose_range(histogram_of(even), "entropy", 100) == pytest.approx((0, 3), abs=0.01)


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy"])
@pytest.mark.parametrize("value", [0, 2, -0.3, 3e38])
def test_every_method_keeps_a_constant(method, value):
    found = choose_range(histogram_of([value] * 9), method, 99.9)
    assert found == pytest.approx(sorted([0, value]))


def test_memory_does_not_grow_with_the_samples():
    model = graph("float[256,64] x, float[64,8] w_a", "y = MatMul (x, w_a)").model
    sample, used = NORMAL[: 256 * 64].reshape(256, 64), []

    def samples():
        for number in range(120):
            if number == 20:
                tracemalloc.start()
            yield sample + number
        used.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert stepwell.quantize(model, samples()).profile.samples == 120
    assert used[0] < 25 * sample.nbytes


@pytest.mark.parametrize("axis", [0, 1])
def test_the_rounding_errors_of_a_window_and_of_a_feature_cancel(axis):
    weights = NORMAL[: 20 * 20 * 9].reshape(20, 20, 3, 3)
    weights = weights * (np.abs(weights) > 0.3)
    scales = weight_scales(weights, axis, None, 1.0)
    rounded = round_weights(weights, scales, axis)
    errors = (
        np.moveaxis(rounded, axis, 0) - np.moveaxis(weights, axis, 0) / scales[:, None, None, None]
    )
    assert np.abs(errors).max() < 1 and np.abs(errors.sum(axis=(2, 3))).max() < 1
    assert np.abs(errors.sum(axis=(1, 2, 3))).max() < 0.501
    assert rounded.min() >= -127 and not rounded[weights == 0].any()
