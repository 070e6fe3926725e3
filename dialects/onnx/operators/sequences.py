"""Sequences, and the operators on optionals that also take plain values."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stepwell.dialects.builtin import FLOAT32, INT64, Shape
from stepwell.dialects.extents import Extent, all_of, equal, is_open, least
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import compute, transpose
from stepwell.dialects.onnx.conversion.graph import inline
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.conversion.open_folding import Unknown
from stepwell.dialects.onnx.conversion.sequence import (
    Part,
    Stack,
    TensorSequence,
    count_of,
    has_sequence,
    item_shape,
)
from stepwell.dialects.onnx.iteration import scan
from stepwell.dialects.onnx.lists import (
    all_parts,
    as_one_stack,
    between,
    items_of,
    length_of,
    only_item,
)
from stepwell.dialects.onnx.loading.types import to_dtype
from stepwell.dialects.onnx.operators.common.declared_types import declared_dtype
from stepwell.dialects.onnx.operators.indexing import checked_indices
from stepwell.dialects.onnx.operators.movement import Span, joined, parts_of, take
from stepwell.dialects.onnx.regions import Rows, Walk, iteration_number, with_shape
from stepwell.dialects.scalar import number


@converts("SequenceEmpty")
def empty_sequence(node: Node) -> Tensor:
    return TensorSequence.holding((), declared_dtype(node, FLOAT32))


@converts("SequenceConstruct")
def construct(node: Node) -> Tensor:
    return TensorSequence.holding(node.inputs, node.input().dtype)


@converts("SequenceLength")
def length(node: Node) -> Tensor:
    if is_open(count := length_of(_parts(node))):
        return compute((), lambda _: number(count, INT64))
    return node.table(np.array(count, np.int64))


@converts("SequenceAt")
def item_at(node: Node) -> Tensor:
    sequence, position = _sequence(node), _position_operand(node, 1)
    if (known := node.main.folder.fold(position)) is not None and known.item() < 0:
        last = sequence.parts[known.item() :]
        if len(last) == -known.item() and all(isinstance(each, Tensor) for each in last):
            return only_item(node, last[:1])
    parts = _parts(node)
    if _is_computed(node, position) and (stack := sequence.whole or as_one_stack(node, parts)):
        safe = checked_indices(node, reshape(position, ()), count_of(stack))
        return compute(item_shape(stack), lambda at: stack.rows[safe[()], *at])
    start = _position(node, 1, 0, length_of(parts))
    return only_item(node, between(node, parts, start, start + 1))


@converts("SequenceInsert")
def insert(node: Node) -> Tensor:
    sequence, item = _sequence(node), node.input(1)
    if item.dtype != sequence.item_dtype:
        node.invalid(f"a sequence of {sequence.item_dtype} cannot hold {item.dtype}")
    if node.optional(2) is None:
        longer = TensorSequence.holding([*sequence.parts, item], item.dtype)
        return replace(longer, follows=sequence.follows)
    count = length_of(parts := _parts(node))
    at = _position(node, 2, 0, count, past_the_end=True)
    before, after = between(node, parts, 0, at), between(node, parts, at, count)
    return TensorSequence.holding([*before, item, *after], item.dtype)


@converts("SequenceErase")
def erase(node: Node) -> Tensor:
    count = length_of(parts := _parts(node))
    at = _position(node, 1, -1, count)
    kept = between(node, parts, 0, at) + between(node, parts, at + 1, count)
    return TensorSequence.holding(kept, _sequence(node).item_dtype)


@converts("SplitToSequence")
def split_to_sequence(node: Node) -> Tensor:
    source, given = node.input(0, least_rank=1), node.optional(1)
    axis, sizes = node.axis(node.attribute("axis", 0), source.rank), node.extents("split", 1)
    if given and given.rank:
        return TensorSequence.holding(parts_of(node, source, axis, sizes or []), source.dtype)
    (size,), extent = sizes or [1], source.shape[axis]
    node.require(size > 0, f"parts cannot have size {0 if is_open(size) else size}")
    shape = (*source.shape[:axis], size, *source.shape[axis + 1 :])
    if not given and not node.attribute("keepdims", 1):
        shape = Walk(axis).without_axis(shape)
    count, rest = extent // size, extent % size
    if is_open(extent, size):
        rest = node.known.most(0, rest)
        last = _pieces(source, axis, count * size, least(1, rest), rest) if rest != 0 else None
        first = Stack(reshape(_pieces(source, axis, 0, count, size).rows, (count, *shape)))
        return TensorSequence.holding(filter(None, [first, last]), source.dtype)
    node.require_short_list(count)
    parts = parts_of(node, source, axis, [size] * count + [rest] * bool(rest))
    parts[:count] = [reshape(part, shape) for part in parts[:count]]
    whole = Stack(reshape(_pieces(source, axis, 0, count, size).rows, (count, *shape)))
    return replace(TensorSequence.holding(parts, source.dtype), whole=None if rest else whole)


def _pieces(source: Tensor, axis: int, start: Extent, count: Extent, size: Extent) -> Stack:
    shape = (*source.shape[:axis], count, size, *source.shape[axis + 1 :])
    pieces = reshape(take(source, {axis: Span(start, count * size)}), shape)
    return Stack(transpose(pieces, [axis, *(n for n in range(len(shape)) if n != axis)]))


@converts("ConcatFromSequence")
def concat_from_sequence(node: Node) -> Tensor:
    parts, stacks = _parts(node), bool(node.attribute("new_axis"))
    node.require(length_of(parts) > 0, "an empty sequence has no shape to be joined in")
    present = (each for each in parts if node.known.proves(count_of(each) > 0))
    shape = item_shape(next(present, parts[0]))
    axis = node.axis(node.attribute("axis"), len(shape) + stacks)
    parts = tuple(_fitted(node, part, shape, None if stacks else axis) for part in parts)
    return joined(node, [_joined_items(part, axis, stacks) for part in parts], axis)


def _fitted(node: Node, part: Part, shape: Shape, free_axis: int | None) -> Part:
    """The shape of a part that turns out to hold no item does not matter."""
    count, own = count_of(part), item_shape(part)
    node.require(
        len(own) == len(shape), f"items of shapes {list(shape)} and {list(own)} differ in rank"
    )
    if not isinstance(part, Stack) or node.known.proves(count > 0):
        return part
    wanted = tuple(own[axis] if axis == free_axis else n for axis, n in enumerate(shape))
    node.assume(equal(count, 0) | all_of(map(equal, own, wanted)), "its items differ in shape")
    return Stack(with_shape(part.rows, (count, *wanted)))


def _joined_items(part: Part, axis: int, stacks: bool) -> Tensor:
    shape, count = item_shape(part), count_of(part)
    if isinstance(part, Stack):
        order = Walk(axis).with_axis(tuple(range(1, 1 + len(shape))), 0)
        part = transpose(part.rows, order)
    if stacks:
        return reshape(part, Walk(axis).with_axis(shape, count))
    return reshape(part, (*shape[:axis], count * shape[axis], *shape[axis + 1 :]))


@converts("SequenceMap")
def sequence_map(node: Node) -> list[Tensor]:
    body, count = node.attribute("body"), length_of(_parts(node))
    lists = {t: all_parts(node, t) for t in node.inputs if isinstance(t, TensorSequence)}
    problem = "its sequences must have one length, and its body as many outputs as it has"
    node.require(len(body.output) == len(node.proto.output), problem)
    node.require_equal([count] * len(lists), list(map(length_of, lists.values())), problem)

    def mapped(items: Sequence[Tensor]) -> list[Tensor]:
        at_hand: dict[Tensor, Tensor] = dict(zip(lists, items, strict=True))
        results = inline(node, body, [at_hand.get(each, each) for each in node.inputs])
        node.require(not has_sequence(results), "its body must give tensors")
        return results

    def step(_: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], Rows]:
        return [], [(each, Walk()) for each in mapped(items)]

    if any(isinstance(part, Stack) for part in itertools.chain(*lists.values())):
        stacks = [as_one_stack(node, parts) for parts in lists.values()]
        if len(walked := [(each.rows, Walk()) for each in stacks if each]) == len(stacks):
            results = scan(node, [], walked, step)[1]
            return [TensorSequence.holding([Stack(each)], each.dtype) for each in results]
    rows = []
    for trip, items in enumerate(
        zip(*(items_of(node, each) for each in lists.values()), strict=True)
    ):
        with node.main.in_iteration(iteration_number(trip)):
            rows.append(mapped(items))
    if not rows:
        label = f"an output of the body of {node.label}"
        dtypes = (to_dtype(value.type.tensor_type.elem_type, label) for value in body.output)
        return [TensorSequence.holding((), dtype) for dtype in dtypes]
    return [TensorSequence.holding(items, items[0].dtype) for items in zip(*rows, strict=True)]


@converts("OptionalHasElement")
def has_element(node: Node) -> Tensor:
    return node.table(np.array(bool(node.inputs)))


@converts("OptionalGetElement")
def get_element(node: Node) -> Tensor:
    return node.input()


def _sequence(node: Node) -> TensorSequence:
    sequence = node.input()
    assert isinstance(sequence, TensorSequence), "the schema's types were checked"
    return sequence


def _parts(node: Node) -> tuple[Part, ...]:
    return all_parts(node, _sequence(node))


def _position_operand(node: Node, operand: int) -> Tensor:
    position = node.input(operand)
    problem = f"input {operand} must have one element, not shape {list(position.shape)}"
    node.require(equal(position.size, 1), problem)
    return reshape(position, ()) if is_open(position.size) else position


def _is_computed(node: Node, position: Tensor) -> bool:
    if node.main.as_in_0_1_0 or node.main.folder.fold(position) is not None:
        return False
    return not node.main.sizes.names or isinstance(node.formulas(position)[0], Unknown)


def _position(
    node: Node, operand: int, default: int, count: Extent, past_the_end: bool = False
) -> Extent:
    """Counted from the start."""
    if node.optional(operand):
        _position_operand(node, operand)
    (position,) = node.extents("position", operand, None) or [default]
    node.require(
        (position >= -count) & (position < count + past_the_end),
        "its position is out of range for the sequence"
        if is_open(position, count)
        else f"position {position} is out of range for a sequence of {count} tensors",
    )
    return node.known.if_negative(position, position + count, position)
