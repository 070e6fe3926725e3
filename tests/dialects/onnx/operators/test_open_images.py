"""Operators on images of open sizes: one program, run at several."""

import numpy as np
import pytest

import stepwell
from support.models import graph
from support.open_nodes import check_sizes, one_program

SIDES = [(1, 10, 20), (2, 1, 3), (1, 7, 5)]


def floats(*values):
    return list(map(np.float32, values))


def test_resize_by_scales():
    def add(nodes, *sides):
        image = nodes.normal(2, *sides)
        nodes.add("Resize", image, None, floats(1, 1, 2, 3))
        nodes.add("Resize", image, None, floats(1, 1, 1.7, 0.7), nearest_mode="floor")
        nodes.add("Resize", image, None, floats(1, 1, 2, 1.234), mode="linear")

    check_sizes(add, [*SIDES, (0, 2, 2), (1, 0, 2)])


def test_resize_by_operands_of_the_call():
    def add(nodes, channels, height, width):
        image, sizes = nodes.normal(1, 2, height, width), np.array([1, 2, width, 4 * channels])
        nodes.add("Resize", image, None, None, sizes, mode="cubic", antialias=1)
        nodes.add("Resize", image, None, np.float32([1, 1, width / 2, 1.5]), mode="linear")

    check_sizes(add, SIDES, levels=[0])


def test_an_axis_that_a_call_leaves_alone_spreads_no_infinity():
    model = graph("float[2,2] x, float[2] s", 'y = Resize <mode="linear"> (x, "", s)').model
    feeds = {"x": np.float32([[1, 1], [np.inf, np.inf]]), "s": np.float32([1, 2])}
    assert one_program(model, 0).run(feeds)["y"][0].tolist() == [1] * 4
    with pytest.raises(stepwell.InputError, match="a scale is not valid"):
        one_program(model, 0).run(feeds | {"s": np.float32([1, -2])})


def test_average_pools():
    def add(nodes, *sides):
        image, window = nodes.normal(2, *sides), {"kernel_shape": [3, 2], "strides": [2, 2]}
        nodes.add("AveragePool", image, pads=[1, 1, 1, 0], ceil_mode=1, **window)
        nodes.add("AveragePool", image, pads=[1, 1, 1, 1], count_include_pad=1, **window)
        nodes.add("AveragePool", image, auto_pad="SAME_LOWER", **window)

    check_sizes(add, SIDES)
