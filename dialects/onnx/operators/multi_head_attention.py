"""ONNX Runtime's MultiHeadAttention and RotaryEmbedding."""

import math
from collections.abc import Callable

from stepwell.dialects.builtin import INT32, INT64
from stepwell.dialects.extents import Extent, equal
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Concat, Slice, Tensor
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.conversion.widening import as_stored, narrowed, widened
from stepwell.dialects.onnx.operators.common.contributed import (
    DOMAIN,
    FLOATS,
    REFUSED,
    check_form,
    count,
    refuse_unless,
)
from stepwell.dialects.onnx.operators.heads import (
    Adjustment,
    Heads,
    attend,
    cached,
    merged,
    score_bias,
)
from stepwell.dialects.onnx.operators.rotation import Rotation, angle_tables
from stepwell.dialects.scalar import Expr, Index, select

_INPUTS = {
    **dict.fromkeys(["query", "key", "value", "bias"], FLOATS),
    "key_padding_mask": (INT32,),
    **dict.fromkeys(["attention_bias", "past_key", "past_value"], FLOATS),
    **dict.fromkeys(["past_sequence_length", "cache_indirection"], REFUSED),
}


@converts(f"{DOMAIN}.MultiHeadAttention")
def multi_head_attention(node: Node) -> list[Tensor]:
    check_form(
        node, _INPUTS, num_heads=int, unidirectional=int, scale=float, mask_filter_value=float
    )
    if any(each and each.rank == 5 for each in node.operands[:2]):
        node.unsupported("a packed query or key", "Export the model for a CPU")
    queries = _projection(node, 0, "query", 0).split()
    batch, heads, _, size = queries.shape
    if node.input(1).rank == 4:  # split and biased already, by an earlier step's cross-attention
        node.require(not node.optional(6), "a key of 4 dimensions cannot have a past")
        keys, values, past = as_stored(node.input(1)), as_stored(node.input(2, least_rank=4)), 0
    else:
        keys, past = _with_past(node, _projection(node, 1, "key", heads * size), 6, "past_key")
        values, _ = _with_past(
            node, _projection(node, 2, "value", 2 * heads * size), 7, "past_value"
        )
    problem = f"keys {list(keys.shape)} and values {list(values.shape)} do not suit the query"
    node.require_equal(keys.shape, (batch, heads, keys.shape[2], size), problem)
    node.require_equal(values.shape[:-1], keys.shape[:-1], problem)
    adjust = _adjustment(node, (*queries.shape[:3], keys.shape[2]), past)
    result = merged(attend(node, queries, keys, values, adjust))
    return [narrowed(result, node.input().dtype), keys, values]


def _projection(node: Node, position: int, name: str, first: int) -> Heads:
    """`first` is where its part of the bias begins."""
    heads = Heads.of(node, node.input(position), count(node, "num_heads"), name)
    if (bias := node.optional(3)) is None:
        return heads
    width = heads.count * heads.size
    problem = f"bias of shape {list(bias.shape)} is too short for {name}"
    node.require(bias.rank == 1 and bias.shape[0] >= first + width, problem)
    part = Slice(widened(bias), (first,), (width,), (1,)).build()
    return Heads(node.map(Expr.__add__, heads.source, part), heads.count, heads.size)


def _with_past(node: Node, heads: Heads, position: int, name: str) -> tuple[Tensor, Extent]:
    """All tokens' heads, and how many of them are past."""
    new = heads.split(None, node.input().dtype)
    if not (node.optional(6) or node.optional(7)):
        return new, 0
    past = cached(node, position, new.shape[0], heads, name)
    node.require(past.dtype == new.dtype, f"{name} must have the type of query")
    return Concat((past, new), 2).build(), past.shape[2]


def _adjustment(node: Node, shape: tuple[Extent, ...], past: Extent) -> Adjustment:
    mask, given = node.optional(4), node.optional(5)
    is_kept = _padding(node, mask, shape) if mask else None
    bias = score_bias(node, given, shape) if given else None

    def adjust(score: Expr, at: Point) -> Expr:
        score = score + bias(at) if bias else score
        if is_kept:
            score = select(is_kept(at), score, score + node.attribute("mask_filter_value", -1e4))
        if not node.attribute("unidirectional"):
            return score
        is_seen = Index(at[3]) <= Index(at[2] + past)
        if past + shape[2] != shape[3]:  # ONNX Runtime lets the last query see every key
            is_seen |= Index(at[2]) >= shape[2] - 1
        return select(is_seen, score, -math.inf)

    return adjust


def _padding(node: Node, mask: Tensor, shape: tuple[Extent, ...]) -> Callable[[Point], Expr]:
    batch, _, queries, keys = shape
    problem = f"key_padding_mask of shape {list(mask.shape)} does not suit scores {list(shape)}"
    if mask.rank == 1:
        node.require(equal(mask.size, batch), problem)
        node.check(mask, lambda n: (n >= 0) & (n <= keys), f"a length is outside [0, {keys}]")
        return lambda at: Index(at[3]) < cast(mask[at[0]], INT64)
    if mask.rank == 2:
        node.require_equal(mask.shape, (batch, keys), problem)
        return lambda at: mask[at[0], at[3]] > 0
    node.require_equal(mask.shape, (batch, queries, keys), problem)
    return lambda at: mask[at[0], at[2], at[3]] > 0


@converts(f"{DOMAIN}.RotaryEmbedding")
def rotary_embedding(node: Node) -> Tensor:
    inputs = {"input": FLOATS, "position_ids": (INT64,), "cos_cache": FLOATS, "sin_cache": FLOATS}
    attributes = "num_heads", "rotary_embedding_dim", "interleaved", "is_packed_batching"
    check_form(node, inputs, scale=float, **dict.fromkeys(attributes, int))
    refuse_unless(node, is_packed_batching=0, scale=1.0)
    source = node.input(0, least_rank=3)
    node.require(source.rank <= 4, f"input of shape {list(source.shape)} has too many dimensions")
    batch, tokens, width = source.shape[0], source.shape[-2], int(source.shape[-1])
    size = width if source.rank == 4 else _head_size(node, width)
    tables = angle_tables(node, 2, size)
    rotated = node.attribute("rotary_embedding_dim") or size
    node.require(2 * tables[0].shape[1] == rotated, f"cos_cache does not rotate {rotated} features")
    given, interleaved = node.input(1), bool(node.attribute("interleaved"))
    key = "positions", given, batch, tokens
    positions = node.once(key, lambda: _positions(node, given, batch, tokens))
    rotation = Rotation.at(node, tables, positions, interleaved)

    def element(at: Point) -> Expr:
        first = at[-1] // size * size if size < width else 0
        n = at[-1] % size if size < width else at[-1]
        return rotation.element(lambda n: source[*at[:-1], n + first], size, at[0], at[-2], n)

    return compute(source.shape, element)


def _head_size(node: Node, width: int) -> int:
    heads = node.attribute("num_heads", 0)
    size = width // heads if heads > 0 else 2 * int(node.input(2, least_rank=2).shape[1])
    node.require(size > 0 and width % size == 0, f"{width} features do not make whole heads")
    return int(size)


def _positions(node: Node, given: Tensor, batch: Extent, tokens: Extent) -> Tensor:
    """One number is the position of the first token."""
    if given.rank == 2:
        return node.shaped(given, (batch, tokens), f"position_ids must be [{batch}, {tokens}]")
    first = node.single(given, "position_ids")
    return compute([tokens], lambda at: first[[0] * first.rank] + Index(at[0]))
