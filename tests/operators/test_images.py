"""Operators that sample, fold and unpool images."""

import itertools

import numpy as np

from support.nodes import Nodes


def test_grid_sample():
    nodes = Nodes()
    modes = itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"])
    for n, (mode, padding) in enumerate(modes):
        image, grid = nodes.normal(2, 3, 4, 5), nodes.normal(2, 6, 7, 2) * 2
        nodes.add("GridSample", image, grid, mode=mode, padding_mode=padding, align_corners=n % 2)
    volume, grid = nodes.normal(1, 2, 3, 1, 5), nodes.normal(1, 2, 3, 4, 3)
    nodes.add("GridSample", volume, grid, padding_mode="reflection")
    nodes.check()


def test_wild_coordinates_read_nothing_outside_the_image():
    image = np.array([[[np.inf, 2, 3]]], np.float32)
    grid = np.array([[[-np.inf], [1e30], [np.nan], [1]]], np.float32)
    expect = [np.array([[[0, 0, np.nan, 1.5]]], np.float32)]
    Nodes().add("GridSample", image, grid, expect=expect).check()


def test_deform_conv():
    nodes = Nodes()
    operands = [(2, 6, 7, 6), (4, 3, 3, 2), (2, 36, 4, 5), (4,), (2, 18, 4, 5)]
    window = {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
    nodes.add(
        "DeformConv", *(nodes.normal(*s) for s in operands), group=2, offset_group=3, **window
    )
    nodes.check()


def test_col2im_and_max_unpool():
    nodes = Nodes()
    window = {"pads": [1, 0, 2, 1], "strides": [2, 4], "dilations": [3, 2]}
    nodes.add("Col2Im", nodes.normal(2, 24, 9), [9, 15], [3, 4], **window)
    nodes.add("Col2Im", nodes.normal(1, 8, 4), [5, 4], [2, 2], strides=[2, 2])
    indices = nodes.integers(0, 40, 2, 2, 5)
    nodes.add(
        "MaxUnpool", nodes.normal(2, 2, 5), indices, kernel_shape=[3], strides=[2], pads=[1, 0]
    )
    nodes.check()
