"""The graphs in cases/: five that broke TVM and Glow, and small ones after other bug reports."""

import numpy as np
import pytest

import stepwell
from support import models, windows
from support.reference import assert_agree, check


@pytest.mark.parametrize("path", models.CASE_PATHS, ids=lambda p: p.stem)
def test_every_level_agrees_with_the_reference(path):
    has_nan = path.stem.startswith("nan-")  # which -O4 assumes away
    check(models.load_case(path), levels=range(4 if has_nan else 5))


def test_conv3d_at_full_size():
    check(
        models.load_case(models.CASES / "founding/conv3d-same-uneven-kernel.onnxtxt", False),
        levels=[3],
    )


def test_upsampling_at_full_size():
    """The reference computes the top left and the bottom right corner of the 1.8 GB."""
    case = models.load_case(models.CASES / "founding/depthwise-deconv-upsample16.onnxtxt", False)
    output = stepwell.compile(case.model).run(case.feeds)["y"]
    assert output.shape == (1, 3, 12288, 12288)
    for corner, kept in (np.s_[:9], np.s_[:128]), (np.s_[-9:], np.s_[-128:]):
        image, (rows, columns) = case.feeds["x"][..., corner, corner], case.weights.values()
        tall = windows.convolve_transposed(image, rows, 3, [16, 1], [1, 1], [8, 0], [144, 9])
        both = windows.convolve_transposed(tall, columns, 3, [1, 16], [1, 1], [0, 8], [144, 144])
        assert_agree({"y": output[..., kept, kept]}, {"y": both[..., kept, kept]})
