"""Random tensors. Each element is a hash of the call's key, of its node and of its position."""

import hashlib
import math

import numpy as np

from stepwell.dialects.algorithms.prefix import running_total
from stepwell.dialects.builtin import FLOAT32, FLOAT64, INT32, INT64, DType, Shape
from stepwell.dialects.extents import is_open
from stepwell.dialects.ir.affine import Affine, linearize
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.formats import working_dtype
from stepwell.dialects.ir.layout import row_major_strides
from stepwell.dialects.ir.subscripts import last_where
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.onnx.conversion.graph import expand
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common.declared_types import declared_dtype
from stepwell.dialects.onnx.operators.reduction import Axes
from stepwell.dialects.scalar import Const, Expr, Index, apply

_UINT64 = np.dtype(np.uint64)

# SplitMix64, by Steele, Lea and Flood: the counter's step, and the rounds that scramble it.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(node: Node) -> Tensor:
    shape, dtype = _result_type(node)
    low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)

    def element(at: Point) -> Expr:
        share = uniform(node, _flat(at, shape), dtype)
        return cast(share * high + (1 - share) * low, dtype)

    return compute(shape, element)


@converts("RandomNormal", "RandomNormalLike")
def random_normal(node: Node) -> Tensor:
    """By the transform of Box and Muller."""
    shape, dtype = _result_type(node)

    def element(at: Point) -> Expr:
        first, second = (uniform(node, _flat(at, shape) * 2 + n, dtype) for n in range(2))
        radius = apply("math.sqrt", -2 * apply("math.log", 1 - first))
        standard = radius * apply("math.cos", second * math.tau)
        return cast(standard * node.attribute("scale", 1.0) + node.attribute("mean", 0.0), dtype)

    return compute(shape, element)


@converts("Bernoulli")
def bernoulli(node: Node) -> Tensor:
    """As the specification says. ONNX's function body gives 1 where it should give 0."""
    if node.main.as_in_0_1_0:
        return expand(node)[0]
    chance = node.input()
    dtype = declared_dtype(node, chance.dtype)

    def element(at: Point) -> Expr:
        drawn = uniform(node, _flat(at, chance.shape), chance.dtype)
        return cast(drawn < cast(chance[at], drawn.dtype), dtype)

    return compute(chance.shape, element)


@converts("Multinomial")
def multinomial(node: Node) -> Tensor:
    """Each sample is a search in the running sum of its row's probabilities."""
    logits, samples = node.input(), node.attribute("sample_size", 1)
    dtype = declared_dtype(node, INT32)
    problem = f"cannot draw {samples} samples of {dtype} from shape {list(logits.shape)}"
    node.require(logits.rank == 2 and samples >= 0 and dtype in (INT32, INT64), problem)
    node.require(logits.shape[1] > 0, problem)
    classes, shape = logits.shape[1], (logits.shape[0], samples)
    largest = Axes(logits.shape, [1]).reduce("max", logits.__getitem__)
    node.check(
        largest,
        lambda x: (x > -math.inf) & (x < math.inf),
        "a row has a NaN or an infinite logit, or no class that is possible",
    )
    odds = node.map(lambda x, top: cast(apply("math.exp", x - top), FLOAT64), logits, largest)
    sums = running_total("add", odds, axis=1)

    def target(at: Point) -> Expr:
        return uniform(node, _flat(at, shape), FLOAT64) * sums[at[0], classes - 1]

    if is_open(classes):  # a search would have no bound on its steps, so this counts
        targets = compute(shape, target)
        return reduce(
            "add", shape, [classes - 1], lambda at, n: cast(sums[at[0], *n] <= targets[at], dtype)
        )

    def element(at: Point) -> Expr:
        drawn, last = target(at), classes - 1
        found = last_where(lambda n: sums[at[0], n - 1] <= drawn, Const(0, INT64), last, last)
        return cast(found, dtype)

    return compute(shape, element)


def uniform(node: Node, position: Affine, dtype: DType) -> Expr:
    """One number of the node's stream, in [0, 1): a float64 for a float64, or else a float32."""
    state = cast(Index(position), _UINT64) * _STEP + _stream(node)
    for shift, factor in _ROUNDS:
        state = (state ^ (state >> shift)) * factor
    working = FLOAT64 if dtype == FLOAT64 else FLOAT32
    digits = np.finfo(working).nmant + 1
    leading = cast(state >> (64 - digits), np.dtype(f"i{working.itemsize}"))
    return cast(leading, working) * 2.0**-digits


def _stream(node: Node) -> Expr:
    """Where the counter starts. Each call, iteration and node without a seed has its own start."""
    origin = node.attribute("seed", (node.name, *node.proto.output))
    start: Expr = Const(_digest(origin), _UINT64)
    for depth, number in enumerate(node.main.iterations):
        start += cast(number[()], _UINT64) * _digest((origin, depth))
    if node.main.as_in_0_1_0:
        return start
    key = node.main.random_key()
    # The factors are odd, so that no bit of the key is lost.
    if node.attribute("seed") is None:
        start += key[[0]] * (_digest((origin, "seed")) | 1)
    return start + key[[1]] * (_digest((origin, "call")) | 1)


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little")


def _flat(at: Point, shape: Shape) -> Affine:
    return linearize(at, row_major_strides(shape))


def _result_type(node: Node) -> tuple[Shape, DType]:
    like = node.optional(0)
    shape = like.shape if like else tuple(node.attribute("shape"))
    dtype = declared_dtype(node, like.dtype if like else FLOAT32)
    if working_dtype(dtype).kind != "f" or (not like and min(shape, default=0) < 0):
        node.invalid(f"cannot draw real numbers for a tensor of {dtype} and shape {list(shape)}")
    return shape, dtype
