"""Cuts and joins the parts of sequences, and carries one through a loop that appends to it."""

from collections.abc import Sequence
from dataclasses import replace

from stepwell.dialects.builtin import is_used
from stepwell.dialects.extents import Extent, OpenExtentError
from stepwell.dialects.ir.tensor import Concat, Tensor, reshape
from stepwell.dialects.onnx.conversion.cuts import RegionValueError
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.dialects.onnx.conversion.sequence import (
    Part,
    Stack,
    TensorSequence,
    count_of,
    item_shape,
)
from stepwell.dialects.onnx.regions import like_if_equal


def all_parts(node: Node, sequence: TensorSequence) -> tuple[Part, ...]:
    if sequence.follows:
        raise RegionValueError(f"{node.label}: it needs the items of earlier iterations.")
    return sequence.parts


def length_of(parts: Sequence[Part]) -> Extent:
    return sum(map(count_of, parts))


def items_of(node: Node, parts: Sequence[Part]) -> list[Tensor]:
    """Their number must not be open."""
    node.require_short_list(int(length_of(parts)))
    return [
        part.item(number) if isinstance(part, Stack) else part
        for part in parts
        for number in range(count_of(part))
    ]


def between(node: Node, parts: Sequence[Part], start: Extent, end: Extent) -> list[Part]:
    """The items from `start` up to `end`. At open positions, a part may turn out to hold none."""
    kept: list[Part] = []
    for part in parts:
        count = count_of(part)
        first, last = (node.known.clamped(each, 0, count) for each in (start, end))
        if (first, last) == (0, count):
            kept.append(part)
        elif first != last:
            kept.append(Stack.of(part).between(first, last))
        start, end = start - count, end - count
    return kept


def only_item(node: Node, parts: Sequence[Part]) -> Tensor:
    """Of parts that hold one item between them, though it may be open which."""
    if len(parts) == 1:
        (part,) = parts
        return reshape(part.rows, item_shape(part)) if isinstance(part, Stack) else part
    shapes = list(map(item_shape, parts))
    if len(set(map(len, shapes))) > 1:
        raise OpenExtentError("the item's rank depends on its position")

    def extent(each: Sequence[Extent]) -> Extent:
        weighted = (n * count_of(part) for n, part in zip(each, parts, strict=True))
        return each[0] if len(set(each)) == 1 else node.shortened(sum(weighted))

    flat = [reshape(rows, [rows.size]) for rows in (Stack.of(part).rows for part in parts)]
    return reshape(Concat(tuple(flat), 0).build(), list(map(extent, zip(*shapes, strict=True))))


def as_one_stack(node: Node, parts: Sequence[Part]) -> Stack | None:
    """None if there are no items, or if their shapes may differ."""
    stacks = [Stack.of(part).rows for part in parts]
    if not stacks:
        return None
    shape = item_shape(parts[0])
    stacks = [like_if_equal(node.main, each, (each.shape[0], *shape)) for each in stacks]
    is_uniform = all(each.shape[1:] == shape for each in stacks)
    return Stack(Concat(tuple(stacks), 0).build()) if is_uniform else None


class Appender:
    """A sequence as the state of a loop that is not unrolled.

    The body may add to its end, which makes a scan output, and read its last item, which makes a
    state.
    """

    def __init__(self, node: Node, initial: TensorSequence) -> None:
        self._node, self._initial = node, initial
        self.states = [part for part in initial.parts[-1:] if isinstance(part, Tensor)]

    def in_the_body(self, states: Sequence[Tensor]) -> TensorSequence:
        sequence = TensorSequence.holding(states, self._initial.item_dtype)
        return replace(sequence, follows=sequence)

    def appended(self, given: Tensor, updated: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The next states, and a stack of the iteration's items if it has any."""
        assert isinstance(given, TensorSequence)
        kept = len(given.parts)
        if not (
            isinstance(updated, TensorSequence)
            and (updated.follows, updated.parts[:kept]) == (given.follows, given.parts)
        ):
            raise RegionValueError(f"{self._node.label}: its body does not only append.")
        if not (added := updated.parts[kept:]):
            return given.tensors, []
        if (stack := as_one_stack(self._node, added)) is None:
            raise RegionValueError(f"{self._node.label}: it appends items of several shapes.")
        return [self._last(state, added[-1]) for state in given.tensors], [stack.rows]

    def _last(self, state: Tensor, last: Part) -> Tensor:
        """One that nothing reads need not keep its shape."""
        if isinstance(last, Tensor) and last.shape == state.shape:
            return last
        if not is_used(state.value):
            return state
        raise RegionValueError(f"{self._node.label}: its last item changes in shape.")

    def result(self, stacks: Sequence[Tensor]) -> TensorSequence:
        """`stacks` have an axis of iterations before that of the items."""
        rows = [reshape(t, (t.shape[0] * t.shape[1], *t.shape[2:])) for t in stacks]
        initial = self._initial
        whole = TensorSequence.holding([*initial.parts, *map(Stack, rows)], initial.item_dtype)
        return replace(whole, follows=initial.follows)
