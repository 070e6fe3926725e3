"""Floats for inputs and weights: normal numbers, and what a graph's *flavours* add to them."""

import numpy as np

FLAVOURS = ["zeros", "whole", "outliers", "NaN", "infinities"]
_SPECIALS = {
    "outliers": [1e20, -9999, -1e20, 1e4],
    "NaN": [np.nan],
    "infinities": [np.inf, -np.inf],
}


def floats(random, shape, dtype, scale, flavours, is_weight):
    array = np.asarray(random.standard_normal(shape))
    array = np.asarray(np.rint(array * 1.5) if "whole" in flavours else array * scale)
    # One NaN in a filter would leave nothing to judge in its feature.
    is_per_feature = array.size == max(shape, default=1)
    for flavour in flavours if array.size > 1 else ():
        if random.random() > (0.25 if is_weight else 0.85):
            continue
        if flavour == "zeros":
            array[_region(random, shape, is_weight)] = 0
        elif flavour in _SPECIALS and (flavour == "outliers" or is_per_feature or not is_weight):
            places = random.integers(0, array.size, random.integers(1, 4))
            array.flat[places] = random.choice(_SPECIALS[flavour], len(places))
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _region(random, shape, is_weight):
    """A hole in an image goes through all its channels."""

    def part(extent):
        length = random.integers((extent + 2) // 3, max(1, 3 * extent // 4) + 1)
        return slice(start := random.integers(0, extent - length + 1), start + length)

    whole_axes = 2 * (len(shape) > 2 and not is_weight)
    return *[slice(None)] * whole_axes, *map(part, shape[whole_axes:])
