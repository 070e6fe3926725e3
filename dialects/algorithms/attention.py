"""Attention as five generics, which an emitter can take through the keys a block at a time.

Their loops are the batch and the heads, a row of queries, and then a key or a feature.
"""

from collections.abc import Callable

from stepwell.dialects.builtin import FLOAT32, Shape
from stepwell.dialects.extents import Extent
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Generic, Reduction
from stepwell.dialects.scalar import Apply, Expr, decay, select

ATTRIBUTE = "attention"
PRODUCTS, SCORES, PEAKS, TOTALS, RESULT = "products", "scores", "peaks", "totals", "result"
_SUM, _MAXIMUM = (Reduction.of(kind, FLOAT32) for kind in ("add", "max"))


def build(
    shape: Shape,
    depth: Extent,
    product: Expr,
    score: Callable[[Expr], Expr],
    features: Extent,
    value: Expr,
    drops_nans: bool,
) -> Tensor:
    """`shape` is the scores'. `product` has a loop over the depth after theirs.

    `value` has the result's loops, and then the key. With `drops_nans`, a row whose softmax is NaN
    weighs every value by 0, as in PyTorch.
    """
    products = Generic(shape, product, (depth,), _SUM, {ATTRIBUTE: PRODUCTS}).build()
    body = score(products[affine.loops(len(shape))])
    scores = Generic(shape, body, attributes={ATTRIBUTE: SCORES}).build()
    peaks = peaks_of(scores).build()
    totals = totals_of(scores, peaks).build()
    return result_of(scores, peaks, totals, features, value, drops_nans).build()


def as_stored(element: Expr) -> Expr:
    """A key or a value may be kept as float16, and widened where it is read."""
    match element:
        case Apply("arith.extf", (stored,)):
            return stored
    return element


def peaks_of(scores: Tensor) -> Generic:
    term = scores[affine.loops(scores.rank)]
    return Generic(scores.shape[:-1], term, scores.shape[-1:], _MAXIMUM, {ATTRIBUTE: PEAKS})


def totals_of(scores: Tensor, peaks: Tensor) -> Generic:
    term = decay(scores[affine.loops(scores.rank)] - peaks[affine.loops(peaks.rank)])
    return Generic(scores.shape[:-1], term, scores.shape[-1:], _SUM, {ATTRIBUTE: TOTALS})


def result_of(
    scores: Tensor, peaks: Tensor, totals: Tensor, features: Extent, value: Expr, drops_nans: bool
) -> Generic:
    row, key = affine.loops(peaks.rank), affine.loop(scores.rank)
    weight = decay(scores[*row, key] - peaks[row]) / totals[row]
    term = (select(totals[row] > 0, weight, 0) if drops_nans else weight) * value
    return Generic((*peaks.shape, features), term, scores.shape[-1:], _SUM, {ATTRIBUTE: RESULT})
