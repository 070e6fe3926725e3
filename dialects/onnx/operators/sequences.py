"""Sequences of known length, and the operators on optionals that also take plain values."""

import itertools

import numpy as np

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.onnx.conversion.graph import inline
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.conversion.sequence import TensorSequence, has_sequence
from stepwell.dialects.onnx.loading.types import to_dtype
from stepwell.dialects.onnx.operators.common.declared_types import declared_dtype
from stepwell.dialects.onnx.operators.movement import joined, parts_of
from stepwell.dialects.onnx.regions import iteration_number


@converts("SequenceEmpty")
def empty_sequence(node: Node) -> Tensor:
    return TensorSequence.holding((), declared_dtype(node, FLOAT32))


@converts("SequenceConstruct")
def construct(node: Node) -> Tensor:
    return TensorSequence.holding(node.inputs, node.input().dtype)


@converts("SequenceLength")
def length(node: Node) -> Tensor:
    return node.table(np.array(len(_sequence(node).items), np.int64))


@converts("SequenceAt")
def item_at(node: Node) -> Tensor:
    items = _sequence(node).items
    return items[_position(node, node.scalar(1), len(items), len(items) - 1)]


@converts("SequenceInsert")
def insert(node: Node) -> Tensor:
    sequence, item = _sequence(node), node.input(1)
    if item.dtype != sequence.item_dtype:
        node.invalid(f"a sequence of {sequence.item_dtype} cannot hold {item.dtype}")
    items = list(sequence.items)
    items.insert(_position(node, node.scalar(2, len(items)), len(items), len(items)), item)
    return TensorSequence.holding(items, item.dtype)


@converts("SequenceErase")
def erase(node: Node) -> Tensor:
    sequence = _sequence(node)
    items = list(sequence.items)
    del items[_position(node, node.scalar(1, -1), len(items), len(items) - 1)]
    return TensorSequence.holding(items, sequence.item_dtype)


@converts("SplitToSequence")
def split_to_sequence(node: Node) -> Tensor:
    source, given = node.input(0, least_rank=1), node.constant(1)
    axis = node.axis(node.attribute("axis", 0), source.rank)
    if given is not None and given.ndim:
        sizes = given.ravel().tolist()
    elif (size := 1 if given is None else given.item()) < 1:
        node.invalid(f"parts cannot have size {size}")
    else:
        extent = source.shape[axis]
        node.require_short_list(extent // size)
        sizes = [min(size, extent - start) for start in range(0, extent, size)]
    parts = parts_of(node, source, axis, sizes)
    if given is None and not node.attribute("keepdims", 1):
        parts = [reshape(part, source.shape[:axis] + source.shape[axis + 1 :]) for part in parts]
    return TensorSequence.holding(parts, source.dtype)


@converts("ConcatFromSequence")
def concat_from_sequence(node: Node) -> Tensor:
    if not (items := list(_sequence(node).items)):
        node.invalid("an empty sequence has no shape to be joined in")
    stacks = bool(node.attribute("new_axis"))
    axis = node.axis(node.attribute("axis"), items[0].rank + stacks)
    if stacks:
        items = [reshape(item, (*item.shape[:axis], 1, *item.shape[axis:])) for item in items]
    return joined(node, items, axis)


@converts("SequenceMap")
def sequence_map(node: Node) -> list[Tensor]:
    body, count = node.attribute("body"), len(_sequence(node).items)
    columns = [t.items if isinstance(t, TensorSequence) else [t] * count for t in node.inputs]
    if any(len(column) != count for column in columns) or len(body.output) != len(
        node.proto.output
    ):
        node.invalid("its sequences must have one length, and its body as many outputs as it has")
    rows = []
    for number, arguments in enumerate(zip(*columns, strict=True)):
        with node.main.in_iteration(iteration_number(number)):
            rows.append(inline(node, body, arguments))
    if has_sequence(itertools.chain(*rows)):
        node.invalid("its body must give tensors")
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


def _position(node: Node, position: int, count: int, last: int) -> int:
    if not -count <= position <= last:
        node.invalid(f"position {position} is out of range for a sequence of {count} tensors")
    return position
