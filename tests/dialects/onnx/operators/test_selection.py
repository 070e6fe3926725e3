import numpy as np
import onnx
import pytest

import stepwell
from support.models import graph_text

RANDOM = np.random.default_rng(0)


def compiled(inputs, nodes, outputs="y", **options):
    return stepwell.compile(onnx.parser.parse_model(graph_text(inputs, nodes, outputs)), **options)


def assert_same(outputs, expected):
    for (name, got), wanted in zip(outputs.items(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, name, strict=True)


def test_non_zero_of_short_long_sparse_dense_and_empty_tensors():
    model = compiled("float[?,?,?] x", "y = NonZero (x)")
    cases = [((2, 3, 5), 0.5), ((2, 3, 5), 0), ((3, 50, 41), 0.01), ((3, 50, 41), 0.9)]
    for shape, share in [*cases, ((2, 0, 3), 1)]:
        x = RANDOM.choice(np.float32([-2, 1e-40, np.nan]), shape)
        x[RANDOM.random(shape) >= share] = -0.0
        assert_same(model.run({"x": x}), [np.array(np.nonzero(x))])


def test_non_zero_of_a_scalar_has_no_rows():
    model = compiled("bool x", "y = NonZero (x)")
    assert [model.run({"x": x})["y"].shape for x in (True, False)] == [(0, 1), (0, 0)]


def test_non_zero_of_constants_leaves_the_model_static():
    nodes = """s = Shape (x)  ones = ConstantOfShape <value = int32[1] {1}> (s)
               y = NonZero (ones)"""
    model = compiled("float[4] x", nodes)
    assert model.outputs[0].shape == (1, 4)
    assert_same(model.run({"x": np.zeros(4, np.float32)}), [np.arange(4)[None]])


@pytest.mark.parametrize("level", [0, 3])
def test_compress(level):
    nodes = """rows = Compress <axis = 0> (x, c)  columns = Compress <axis = -1> (x, c)
               flat = Compress (x, c)"""
    model = compiled("int16[4,3] x, bool[?] c", nodes, "rows, columns, flat", opt_level=level)
    x = RANDOM.integers(-9, 9, (4, 3), np.int16)
    for c in np.array([True, False, True, False]), np.array([False]):
        expected = [np.compress(c, x, axis) for axis in (0, -1, None)]
        assert_same(model.run({"x": x, "c": c}), expected)


def unique(x, axis, is_sorted):
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
    places = np.argsort(order)
    return values.take(order, axis or 0), firsts[order], places[inverse.ravel()], counts[order]


@pytest.mark.parametrize(
    ("element", "x", "axis", "is_sorted", "level"),
    [
        ("float", np.float32([[2, np.nan, -np.inf], [np.nan, 2, 0]]), None, 1, 0),
        ("uint64", RANDOM.integers(-40, 40, 300).view(np.uint64), None, 0, 3),
        ("int8", RANDOM.integers(-1, 1, (3, 40, 1), np.int8), 1, 1, 3),
        ("bool", RANDOM.random((9, 2)) < 0.5, 0, 0, 3),
        ("float", np.zeros((0, 2), np.float32), 0, 1, 3),
    ],
)
def test_unique(element, x, axis, is_sorted, level):
    attributes = f"sorted = {is_sorted}" + (f", axis = {axis}" if axis is not None else "")
    nodes = f"y, i, v, c = Unique <{attributes}> (x)"
    model = compiled(f"{element}{list(x.shape)} x", nodes, "y, i, v, c", opt_level=level)
    assert_same(model.run({"x": x}), unique(x, axis, is_sorted))
