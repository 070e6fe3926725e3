import re

import numpy as np
import pytest

from stepwell.dialects.algorithms.toom_cook import Conv1d, transforms
from stepwell.dialects.algorithms.winograd import TILES, ConvolutionShape
from stepwell.passes.graph.assign_layouts import AssignLayouts
from stepwell.passes.graph.winograd import Winograd
from support.models import graph
from support.passes import checked_ir, ir_after


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_the_matrices_compute_a_correlation(stride):
    generator, axes = np.random.default_rng(0), []
    for taps in range(1, 30):
        shape = ConvolutionShape(1, 9, 9, 8, 8, (1, taps), (1, stride))
        axes += [Conv1d(tile, taps, stride) for tile in shape.tiles]
    assert {axis.taps for axis in axes} == set(range(stride + 1, 7 * stride + 1))
    for axis in axes:
        matrices, (data, taps) = transforms(axis), map(generator.random, (axis.span, axis.taps))
        result = matrices.output @ ((matrices.filter @ taps) * (matrices.input @ data))
        np.testing.assert_allclose(result, np.correlate(data, taps)[::stride], atol=1e-12)


@pytest.mark.parametrize("tile", TILES)
def test_a_layer_becomes_three_stages_and_a_guard_that_name_their_tile(tile):
    case = graph("float[1,9,11,7] x, float[10,9,3,3] w_", "y = Conv <pads = [1,0,1,2]> (x, w_)")
    forced = Winograd(tile=tile)
    ir = checked_ir(case, AssignLayouts(), forced)
    assert ir.count("stepwell.winograd") == ir.count(f"tile = {tile} ") == 7
    assert ir.count("stepwell.guard") == 4
    assert f"tensor<1x{-(-11 // tile)}x{-(-7 // tile)}x{tile + 2}x{tile + 2}x10xf32>" in ir


def test_the_tile_shrinks_as_weights_come_to_outweigh_the_image():
    def tile(side, channels):
        inputs = f"float[1,{channels},{side},{side}] x, float[{channels},{channels},3,3] w_"
        case = graph(inputs, "y = Conv <pads = [1,1,1,1]> (x, w_)")
        found = re.search(r"tile = (\d)", ir_after(case, AssignLayouts(), Winograd()).text)
        return found and int(found[1])

    assert [tile(54, 64), tile(14, 256), tile(7, 512), tile(1, 512)] == [6, 5, 2, None]


@pytest.mark.parametrize(
    ("filters", "settings", "reason"),
    [
        ("float[16,16,3,3] w_", "<strides = [1,3]>", "the kernel is 3x3 with stride 3"),
        ("float[16,16,3,3] w_", "<dilations = [1,2]>", "the kernel is dilated"),
        ("float[16,8,3,3] w_", "<group = 2>", "the layer has groups"),
        ("float[16,16,8,3] w_", "", "the kernel is 8x3"),
        ("float[16,16,3,3] given", "", "the filters are not constant"),
    ],
)
def test_it_says_why_it_declines(filters, settings, reason):
    case = graph(
        f"float[1,16,12,12] x, {filters}", f"y = Conv {settings} (x, {filters.split()[1]})"
    )
    ir = checked_ir(case, AssignLayouts(), Winograd())
    assert f'"no Winograd: {reason}"' in ir
    assert "stepwell.winograd" not in ir
