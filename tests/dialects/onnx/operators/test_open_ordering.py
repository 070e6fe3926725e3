import numpy as np
import pytest

import stepwell
from support.models import constant, graph
from support.open_sizes import at_sizes, check_sizes


def test_top_k_of_an_open_axis_and_count():
    case = graph("float[n,b] x, int64[1] k", "y, at = TopK <axis = 0> (x, k)", "y, at")
    counts = [(1, 1), (9, 0), (256, 7), (257, 257), (700, 300), (20011, 40)]
    model = check_sizes(case, [{"n": n, "b": 3, "k": k} for n, k in counts], level=1)
    assert model.run(at_sizes(case, n=0, b=2, k=0).feeds)["y"].shape == (0, 2)
    for k in -1, 4:
        with pytest.raises(stepwell.InputError, match="TopK"):
            model.run(at_sizes(case, n=3, b=2, k=k).feeds)


def test_running_totals_and_selections():
    nodes = f"""{constant("axis", [1])}  y = CumSum <exclusive = 1, reverse = 1> (x, axis)
        z = Compress <axis = 1> (x, keep)"""
    case = graph("int64[b,n] x, bool[m] keep", nodes, "y, z")
    sizes = [(1, 1, 1), (2, 0, 0), (0, 3, 3), (3, 17, 9), (2, 5000, 5000)]
    check_sizes(case, [dict(zip("bnm", each, strict=True)) for each in sizes])


def test_unique_slices_of_open_width():
    case = graph("int8[n,b] x", "y, i, j, c = Unique <axis = 0> (x)", "y, i, j, c")
    check_sizes(case, [{"n": 1, "b": 1}, {"n": 30, "b": 1}, {"n": 400, "b": 2}], 1)


def test_suppression():
    inputs = "float[b,n,4] x, float[b,c,n] s, int64[1] most, float[1] iou, float[1] least"
    case = graph(inputs, "y = NonMaxSuppression (x, s, most, iou, least)")
    rows = [
        (1, 1, 1, 5, -9),
        (2, 3, 40, 4, 0),
        (1, 2, 3000, 2**62, 1),
        (1, 2, 9, 3, 9),
        (2, 2, 9, 0, 0),
    ]
    sizes = [dict(zip(["b", "c", "n", "most", "least"], each, strict=True)) for each in rows]
    model = check_sizes(case, [each | {"iou": 0.4} for each in sizes])
    for b, c, n in 1 - np.eye(3, dtype=int):
        feeds = at_sizes(case, b=b, c=c, n=n, most=2**62, iou=0.5, least=-9).feeds
        assert model.run(feeds)["y"].shape == (0, 3)
