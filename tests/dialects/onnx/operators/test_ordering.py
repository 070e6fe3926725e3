import numpy as np
import pytest

from support.nodes import Nodes


def add_top(nodes, x, count, axis=-1, largest=1):
    places = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN comes last
    order = np.argsort(-places if largest else places, axis, kind="stable")
    found = np.take(order, range(count), axis)
    expect = [np.take_along_axis(x, found, axis), found]
    nodes.add("TopK", x, [count], axis=axis, largest=largest, expect=expect)


def test_top_k_is_stable_by_every_method():
    nodes = Nodes()
    special = np.array([0, np.nan, -0.0, np.inf, -1, -np.inf, 0, -np.nan, 1e-45], np.float32)
    add_top(nodes, special, 9)
    add_top(nodes, special.astype(np.float64), 8, largest=0)
    add_top(nodes, np.array([2**63, 1, 2**64 - 1, 0], np.uint64), 3)
    add_top(nodes, nodes.integers(0, 256, 3, 700, 2, dtype=np.uint8), 5, axis=1)
    add_top(nodes, nodes.integers(-20, 20, 2, 301), 301, largest=0)
    add_top(nodes, np.full(301, np.iinfo(np.int32).min, np.int32), 40)
    add_top(nodes, nodes.normal(0, 4), 2)
    add_top(nodes, nodes.normal(3, 4), 0)
    nodes.check()


def test_top_k_of_a_vocabulary():
    nodes = Nodes()
    add_top(nodes, nodes.normal(2, 50257).round(2), 50)
    nodes.check([3], gpu=False)


@pytest.mark.parametrize(("operator", "ufunc"), [("CumSum", np.add), ("CumProd", np.multiply)])
def test_running_totals(operator, ufunc):
    nodes = Nodes(opset=26)
    for x, axis, exclusive, reverse in [
        (1 + nodes.normal(2, 37, 3) / 9, 1, 1, 1),
        (nodes.integers(-(2**40), 2**40, 2, 300), -1, 1, 0),
        (np.array([1, 2, np.inf, 3, np.nan, 4], np.float32), 0, 0, 0),
        (nodes.normal(2, 0), 1, 0, 1),
    ]:
        line = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
        start = np.full((exclusive, *line.shape[1:]), ufunc.identity, x.dtype)
        totals = ufunc.accumulate(np.concatenate([start, line]))[: len(line)]
        expect = [np.moveaxis(totals[:: -1 if reverse else 1], 0, axis)]
        nodes.add(operator, x, axis, exclusive=exclusive, reverse=reverse, expect=expect)
    nodes.check()


def test_a_long_running_sum_keeps_its_precision():
    x = np.full(100_000, 0.1, np.float32)
    (sums,) = Nodes().add("CumSum", x, 0).run()
    np.testing.assert_allclose(sums, np.cumsum(x, dtype=np.float64), rtol=1e-6)
