"""ONNX's Attention over open extents. Its function body would scale and copy the whole cache."""

import math

from stepwell.dialects.builtin import BOOL, FLOAT32, Shape
from stepwell.dialects.extents import Extent, equal, is_open
from stepwell.dialects.ir.tensor import Concat, Tensor
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.onnx.conversion.graph import expand
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.heads import Adjustment, Heads, attend, capped, merged
from stepwell.dialects.scalar import Const, Expr, Index, compare, select

_HEADS = "q_num_heads", "kv_num_heads", "kv_num_heads"
_WINDOWS = "left_window_size", "right_window_size"


@converts("Attention")
def attention(node: Node) -> list[Tensor]:
    if not (_is_plain(node) and _mask_is_whole(node)):
        return expand(node)
    queries, keys, values = (_split(node, position) for position in range(3))
    past = node.input(4).shape[2] if node.optional(4) else 0
    if node.optional(4):
        keys, values = _appended(node, node.input(4), keys), _appended(node, node.input(5), values)
    batch, heads, count, size = queries.shape
    shared, length = keys.shape[1:3]
    problem = f"K {list(keys.shape)} and V {list(values.shape)} do not suit Q {list(queries.shape)}"
    node.require(shared > 0 and heads % shared == 0, problem)
    node.require_equal(keys.shape, (batch, shared, length, size), problem)
    node.require_equal(values.shape[:3], keys.shape[:3], problem)
    hide = _hiding(node, (batch, heads, count, length), past)
    result = attend(node, queries, keys, values, lambda score, at: hide(capped(node, score), at))
    if node.optional(3) or node.attribute(_WINDOWS[0], -1) >= 0:
        result = _zero_where_blind(node, result, hide, length, past)
    return [merged(result) if node.input().rank == 3 else result, keys, values]


def _is_plain(node: Node) -> bool:
    """Whether it is float32 attention whose heads are fixed, and whose tokens are not."""
    operands = [each for n, each in enumerate(node.operands) if each and n != 3]
    rank, mask = node.input().rank, node.optional(3)
    if rank not in (3, 4) or [each.rank for each in operands] not in (
        [rank] * 3,
        [rank] * 3 + [4, 4],
    ):
        return False
    fixed = [
        n for each in operands for n in (each.shape[1::2] if each.rank == 4 else each.shape[2:])
    ]
    return (
        any(is_open(each.shape[-2]) for each in operands)
        and not (is_open(*fixed) or 0 in fixed or node.wants_output(3))
        and all(each.dtype == FLOAT32 for each in operands)
        and (mask is None or (mask.dtype in (BOOL, FLOAT32) and mask.rank > 0))
        and (rank == 4 or all(node.attribute(name, 0) > 0 for name in _HEADS))
        and node.attribute("softmax_precision", 1) == 1
        and node.attribute("scale", 1.0) > 0
        and node.attribute("softcap", 0.0) >= 0
    )


def _mask_is_whole(node: Node) -> bool:
    """A mask may be shorter than the keys."""
    if (mask := node.optional(3)) is None:
        return True
    past = node.input(4).shape[2] if node.optional(4) else 0
    is_whole = equal(mask.shape[-1], past + node.input(1).shape[-2])
    return node.known.proves(is_whole) or (
        node.main.sizes.may_take_shortcut
        and node.takes_shortcut(is_whole, "attn_mask is not as long as the keys")
    )


def _split(node: Node, position: int) -> Tensor:
    if (source := node.input(position)).rank == 4:
        return source
    return Heads.of(node, source, node.attribute(_HEADS[position]), "QKV"[position]).split()


def _appended(node: Node, past: Tensor, new: Tensor) -> Tensor:
    shape = (*new.shape[:2], past.shape[2], new.shape[3])
    problem = f"a past of shape {list(past.shape)} does not suit {list(new.shape)}"
    return Concat((node.shaped(past, shape, problem), new), 2).build()


def _hiding(node: Node, shape: Shape, past: Extent) -> Adjustment:
    left, right = (node.attribute(name, -1) for name in _WINDOWS)
    right = 0 if node.attribute("is_causal") else right
    if mask := node.optional(3):
        node.require_broadcasts(mask, shape)

    def hide(score: Expr, at: Point) -> Expr:
        if mask:
            given = mask[*node.broadcast_to(shape, mask, at[:-1]), at[-1]]
            score = select(given, score, -math.inf) if mask.dtype == BOOL else score + given
        if left >= 0:
            score = select(Index(at[3]) >= Index(at[2] + past - left), score, -math.inf)
        if right >= 0:
            score = select(Index(at[3]) <= Index(at[2] + past + right), score, -math.inf)
        return score

    return hide


def _zero_where_blind(
    node: Node, result: Tensor, hide: Adjustment, length: Extent, past: Extent
) -> Tensor:
    """A query that sees no key gives zeros. Heads that share a mask share the search."""
    mask, (batch, heads, count, _) = node.optional(3), result.shape
    heads = heads if mask and mask.rank > 2 and mask.shape[-3] != 1 else 1

    def largest() -> Tensor:
        zero = Const(0, FLOAT32)
        return reduce("max", (batch, heads, count), [length], lambda at, n: hide(zero, (*at, *n)))

    options = (node.attribute(name) for name in ("is_causal", *_WINDOWS))
    best = node.once(("blind", mask, batch, heads, count, length, past, *options), largest)

    def element(at: Point) -> Expr:
        is_blind = compare("eq", best[at[0], at[1] * (heads > 1), at[2]], -math.inf)
        return select(is_blind, 0, result[at])

    return compute(result.shape, element)
