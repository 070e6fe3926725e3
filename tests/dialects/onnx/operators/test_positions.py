"""Operators that take positions, lengths or tokens from data."""

import numpy as np
import pytest

import stepwell
from support.nodes import Nodes

CACHE, UPDATE = np.zeros((2, 4, 1), np.float32), np.ones((2, 3, 1), np.float32)


def test_against_onnx_runtime():
    nodes = Nodes()
    nodes.add("Trilu", nodes.normal(2, 3, 4), np.array(-1), upper=0)
    nodes.add("OneHot", np.array([[-4, -3, -1], [0, 2, 3]]), 3, nodes.normal(2), axis=1)
    nodes.add("ReverseSequence", nodes.normal(4, 3, 2), np.array([1, 4, 3]))
    pool = {"pool_int64s": [2, 0, 1, 1, 0, 2, 2, 0, 2, 1, 0, 0, 1, 1], "ngram_counts": [0, 2, 8]}
    for mode, shape, least in ("TF", (3, 40), 1), ("IDF", (6,), 2), ("TFIDF", (2, 30), 2):
        grams = {"min_gram_length": least, "max_gram_length": 3, "max_skip_count": 2}
        places = range(7)[:: -1 if mode == "TF" else 1]
        told = {"mode": mode, "ngram_indexes": places, "weights": nodes.normal(7).tolist()}
        nodes.add("TfIdfVectorizer", nodes.integers(0, 4, *shape), **pool, **grams, **told)
    nodes.check()


def test_a_circular_cache_takes_any_write_index():
    update = np.arange(1, 7, dtype=np.float32).reshape(UPDATE.shape)
    expect = [np.array([[2, 3, 0, 1], [5, 6, 0, 4]], np.float32)[..., None]]
    starts = np.array([-1, 2**63 - 1])
    Nodes(24).add("TensorScatter", CACHE, update, starts, mode="circular", expect=expect).check()


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("TensorScatter", [CACHE, UPDATE, np.array([0, 2])], {}),
        ("ReverseSequence", [CACHE, np.array([1, 1, 2**62, -(2**63)])], {}),
        ("MaxUnpool", [UPDATE, np.full(UPDATE.shape, -1)], {"kernel_shape": [2]}),
        ("RoiAlign", [CACHE[None], CACHE[..., 0], np.array([0, 1])], {"sampling_ratio": 1}),
    ],
)
def test_a_position_out_of_range_names_its_node(operator, operands, attributes):
    with pytest.raises(stepwell.InputError, match=f"'{operator}0'.* is outside"):
        Nodes(24).add(operator, *operands, **attributes).run()


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "complaint"),
    [
        ("TopK", [CACHE, [2]], {"outputs": 2}, "k is 2"),
        ("Einsum", [CACHE], {"equation": "ij"}, "does not suit"),
        ("Einsum", [CACHE], {"equation": "i.jk"}, "not an equation"),
        ("Einsum", [CACHE], {"equation": "iik"}, "unequal axes"),
        ("Einsum", [CACHE], {"equation": "ijk->l"}, "no operand has"),
        ("Einsum", [CACHE, UPDATE], {"equation": "ijk,ijk"}, "extents 4 and 3"),
        ("Det", [CACHE], {}, "not square"),
        ("DFT", [CACHE, None, -1], {}, "cannot be transformed"),
        ("STFT", [CACHE, 1, None, 5], {}, "frames of 5"),
        ("GridSample", [CACHE, UPDATE[:1]], {}, "cannot sample"),
        ("Col2Im", [CACHE, [3, 3], [2, 2]], {}, "does not hold"),
        ("DeformConv", [CACHE, CACHE, UPDATE], {}, "offset must have shape"),
    ],
)
def test_a_bad_node_is_refused(operator, operands, attributes, complaint):
    with pytest.raises(stepwell.ModelError, match=complaint):
        Nodes().add(operator, *operands, **attributes).run()
