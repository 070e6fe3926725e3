import numpy as np
import pytest

import stepwell
from stepwell.passes.graph.split_phases import SplitPhases
from support import windows
from support.checked_mode import checked_mode
from support.models import graph
from support.open_sizes import one_program
from support.passes import checked_ir, ir_after
from support.reference import check

OPERANDS = "float[1,4,5,6] x, float[4,3,4,4] w_"


def test_no_zeros_are_inserted_and_each_output_takes_a_quarter_of_the_taps():
    case = graph(OPERANDS, "y = ConvTranspose <group = 2, strides = [2,2]> (x, w_)")
    ir = checked_ir(case, SplitPhases())
    assert "tensor.insert_slice" in ir_after(case)
    assert "tensor.insert_slice" not in ir
    assert "tensor<6x2x2x2x2x2xf32>" in ir  # features, channels, 2x2 taps, 2x2 phases


def test_a_dilated_axis_keeps_its_zeros_while_the_other_is_split():
    case = graph(OPERANDS, "y = ConvTranspose <strides = [2,2], dilations = [1,2]> (x, w_)")
    ir = checked_ir(case, SplitPhases())
    assert "tensor.insert_slice" in ir
    assert "tensor<3x4x2x4x2xf32>" in ir


def test_it_says_why_it_declines():
    case = graph(OPERANDS, "y = ConvTranspose <strides = [2,2], dilations = [2,2]> (x, w_)")
    assert "no split by phase: each strided axis is dilated too" in checked_ir(case, SplitPhases())


def test_an_infinite_pixel_reaches_only_the_outputs_under_its_taps():
    case = graph(
        "float[1,1,9] x, float[1,16,4] w_pos_", "y = ConvTranspose <strides = [3]> (x, w_pos_)"
    )
    case.feeds["x"][0, 0, 4] = np.inf
    image, filters = case.feeds["x"], case.weights["w_pos_"]
    check(case, expected={"y": windows.convolve_transposed(image, filters, 1, [3], [1], [0], [28])})


@pytest.mark.parametrize(
    ("inputs", "strides"),
    [
        ("float[1,1,7,13] x, float[1,16,6,13] w_", [1, 2]),
        ("float[1,1,12,6] x, float[1,4,11,6] v", [2, 2]),
    ],
    ids=["a tile within a phase", "a tile across phases"],
)
def test_phases_of_uneven_length_give_the_same_bits_on_any_number_of_threads(inputs, strides):
    case = graph(inputs, f"y = ConvTranspose <strides = {strides}> (x, {inputs.split()[-1]})")
    alone, shared = (stepwell.compile(case.model, threads=n).run(case.feeds)["y"] for n in (1, 7))
    np.testing.assert_array_equal(alone, shared)


def test_an_empty_image_is_not_read_where_phases_cannot_be_split():
    nodes = "y = ConvTranspose <strides = [2], dilations = [3]> (x, w_)"
    model = one_program(graph("float[1,2,n] x, float[2,3,4] w_", nodes).model)
    for guard in "leading", "trailing":
        with checked_mode(guard):
            y = model.run({"x": np.ones((1, 2, 0), np.float32)})["y"]
        np.testing.assert_array_equal(y, np.zeros((1, 3, 8)))
