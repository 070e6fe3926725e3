import pytest

import stepwell
from support.models import graph
from support.passes import FIXED_TARGET
from support.reference import check


def layer(image, filters, settings):
    inputs = f"float{image} x, float{filters} w_, float[{filters[0]}] w_bias"
    return graph(inputs, f"c = Conv <{settings}> (x, w_, w_bias)  y = Relu (c)")


def has_winograd(case):
    return "@winograd" in stepwell.emit(case.model, "kernels", FIXED_TARGET)


@pytest.mark.parametrize(
    ("image", "filters", "settings"),
    [
        ([2, 16, 5, 11, 13], [32, 16, 3, 3, 3], "pads = [1,1,1,1,1,1]"),
        ([1, 12, 9, 14, 12], [24, 12, 2, 3, 3], "pads = [0,2,0,1,0,1], strides = [2,1,1]"),
        ([1, 16, 7, 14, 14], [32, 16, 3, 3, 3], "dilations = [3,1,1]"),
        ([1, 32, 3, 12, 12], [32, 32, 1, 3, 3], "pads = [0,1,1,0,1,1]"),
        ([1, 3, 4, 24, 24], [32, 3, 5, 3, 3], "pads = [2,1,1,2,1,1]"),
    ],
)
def test_a_3d_layer_goes_by_winograd(image, filters, settings):
    case = layer(image, filters, settings)
    assert has_winograd(case)
    check(case, [3], threads=2)


@pytest.mark.parametrize(
    ("filters", "settings"),
    [
        ([32, 16, 3, 3, 3], "strides = [1,2,1]"),
        ([32, 16, 3, 3, 3], "dilations = [1,1,2]"),
        ([32, 8, 3, 3, 3], "group = 2"),
        ([32, 16, 3, 3, 1], "group = 1"),
    ],
)
def test_other_3d_layers_are_left_alone(filters, settings):
    assert not has_winograd(layer([1, 16, 5, 14, 14], filters, settings))
