"""TfIdfVectorizer on integer tokens: a binary search in the pool for each n-gram of the input."""

import itertools

import numpy as np

from stepwell.dialects.algorithms.scatter import Scatter
from stepwell.dialects.builtin import FLOAT32, INT64
from stepwell.dialects.extents import least
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.subscripts import clamped, last_where
from stepwell.dialects.ir.tensor import Slice, Tensor, filled, reshape
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.scalar import Const, Expr, Index, arithmetic_op, compare, select
from stepwell.runtime.memory import Array


@converts("TfIdfVectorizer")
def tf_idf(node: Node) -> Tensor:
    source, mode = node.input(0, least_rank=1), node.choice("mode", ["TF", "IDF", "TFIDF"])
    places = np.array(node.attribute("ngram_indexes"), np.int64)
    weights = np.array(node.attribute("weights") or np.ones(places.size), np.float32)
    pools = _pools(node)
    bounds = [0, *itertools.accumulate(map(len, pools))]
    if source.rank > 2 or not 0 < bounds[-1] == places.size == weights.size or places.min() < 0:
        node.invalid("the input, the pool, ngram_indexes and weights do not suit each other")
    tokens = reshape(source, (1, *source.shape)[-2:])
    # The last column counts the n-grams that are not in the pool.
    width = int(places.max()) + 1
    counts = filled([tokens.shape[0] * (width + 1)], Const(0, FLOAT32))
    wanted = range(node.attribute("min_gram_length"), node.attribute("max_gram_length") + 1)
    for pool, start in zip(pools, bounds, strict=False):
        if pool.size and not tokens.is_empty and pool.shape[1] in wanted:
            targets = _lookups(node, tokens, pool, places[start:][: len(pool)], width)
            ones = filled(targets.shape, Const(1, FLOAT32))
            counts = Scatter(counts, targets, ones, arithmetic_op("add", FLOAT32)).build()
    rows = reshape(counts, (tokens.shape[0], width + 1))
    result = Slice(rows, (0, 0), (tokens.shape[0], width), (1, 1)).build()
    if mode != "TF":
        by_place = np.zeros(width, np.float32)
        by_place[places] = weights
        result = node.map(
            lambda n, weight: select(n > 0, weight, 0) if mode == "IDF" else n * weight,
            result,
            node.table(by_place),
        )
    return reshape(result, (*source.shape[:-1], width))


def _pools(node: Node) -> list[Array]:
    """The 1-grams, the 2-grams and so on, a row for each."""
    items = np.array(node.attribute("pool_int64s", []), np.int64)
    pools = np.split(items, node.attribute("ngram_counts"))[1:]
    if any(pool.size % length for length, pool in enumerate(pools, 1)):
        node.invalid("ngram_counts does not cut the pool into whole n-grams")
    return [pool.reshape(-1, length) for length, pool in enumerate(pools, 1)]


def _lookups(node: Node, tokens: Tensor, pool: Array, places: Array, width: int) -> Tensor:
    """For each row, skip and start, the element of the flat counts that its n-gram goes to."""
    (rows, extent), (count, length) = tokens.shape, pool.shape
    order = np.lexsort(pool.T[::-1])
    grams, columns = node.table(pool[order]), node.table(places[order])
    skips = least(extent, max(0, node.attribute("max_skip_count")) + 1) if length > 1 else 1

    def target(at: Point) -> Expr:
        spots = [Index(at[2] + (at[1] + 1) * n) for n in range(length)]
        gram = [cast(tokens[at[0], clamped(spot, extent)], INT64) for spot in spots]

        def not_after(entry: Expr) -> Expr:
            holds = grams[entry, length - 1] <= gram[-1]
            for n in reversed(range(length - 1)):
                holds = (grams[entry, n] < gram[n]) | ((grams[entry, n] <= gram[n]) & holds)
            return holds

        entry = last_where(not_after, Const(0, INT64), count - 1, count - 1)
        found = spots[-1] < extent
        for n, token in enumerate(gram):
            found &= compare("eq", grams[entry, n], token)
        return Index(at[0] * (width + 1)) + select(found, columns[entry], width)

    return reshape(compute((rows, skips, extent), target), [rows * skips * extent])
