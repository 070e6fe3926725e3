import numpy as np
import pytest

import stepwell
from support.control_flow import body
from support.models import graph
from support.reference import check

MIXING = body(
    "float[2] s, float[2] a, float[2] b",
    "float[2] n, float[2] p, float[2] q",
    "m = Mul (s, a)  n = Add (m, b)  p = Identity (n)  q = Sub (a, w_)",
)


def test_every_axis_and_direction():
    attributes = """num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
        scan_output_axes = [-1, 0], scan_output_directions = [0, 1]"""
    nodes = f"y, u, v = Scan <body = {MIXING}, {attributes}> (start, x, z)"
    inputs = "float[2] start, float[2,5] x, float[5,2] z, float[2] w_"
    check(graph(inputs, nodes, "y, u, v"), [0, 3])


@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_opset_8_has_a_batch_and_lengths(lengths):
    scan = f"Scan <body = {MIXING}, num_scan_inputs = 2, directions = [1, 0]>"
    inputs = "int64[3] lengths, float[3,2] start, float[3,4,2] x, float[3,4,2] z, float[2] w_"
    case = graph(inputs, f'y, u, v = {scan} ("{lengths}", start, x, z)', "y, u, v", opset=8)
    case.feeds["lengths"] = np.array([2, 4, 1])
    check(case, [3])


def test_sequences_must_be_of_one_length():
    nodes = f"y, u, v = Scan <body = {MIXING}, num_scan_inputs = 2> (start, x, z)"
    case = graph("float[2] start, float[4,2] x, float[5,2] z, float[2] w_", nodes)
    with pytest.raises(stepwell.StepwellError, match=r"one length, not \[4, 5\]"):
        stepwell.compile(case.model)
