"""The comparison with the reference sees small elements beside large ones."""

import numpy as np
import pytest

from support.reference import assert_agree

WANTED = np.float32([1e6, 1, -2, 0.5, 0, 0, 0, 0, 0, np.inf, np.nan])


def moved(place, error):
    array = WANTED.copy()
    array[place] += error
    return {"y": array}


@pytest.mark.parametrize("place", [1, 4])
def test_a_wrong_small_element_is_not_hidden_by_a_large_one(place):
    assert_agree(moved(place, 0.01), {"y": WANTED}, cancels=True)
    with pytest.raises(AssertionError):
        assert_agree(moved(place, 0.01), {"y": WANTED})


@pytest.mark.parametrize(("place", "error"), [(0, 50), (1, 1e-4), (4, 1e-4)])
def test_each_element_may_have_an_error_of_its_own_size(place, error):
    assert_agree(moved(place, error), {"y": WANTED})


def test_no_error_passes_that_share_of_the_largest():
    with pytest.raises(AssertionError):
        assert_agree({"y": np.float32([1, 1.0002])}, {"y": np.float32([1, 1])})
