"""Branches whose results differ in extents, and what import can tell of a flag or a count."""

from collections.abc import Sequence

from stepwell.dialects.builtin import Shape
from stepwell.dialects.extents import Condition, Extent, Truth, as_extent, equal, is_open, negated
from stepwell.dialects.ir.tensor import Concat, Tensor, empty, respell
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.dialects.onnx.conversion.open_folding import Unknown
from stepwell.dialects.onnx.conversion.sequence import Stack, TensorSequence, has_sequence
from stepwell.dialects.onnx.lists import all_parts, as_one_stack
from stepwell.dialects.onnx.regions import (
    Branch,
    Choice,
    are_alike,
    with_shape,
)


def either(node: Node, flag: Tensor, branches: Sequence[Branch]) -> list[Tensor] | None:
    """An extent that is a in one branch and b in the other is a*f + b*(1 - f), for the flag f."""
    holds = truth_of(node, flag)
    choice = Choice(node.main, flag, branches, holds if isinstance(holds, Condition) else None)
    if are_alike(*choice.yielded):
        return choice.finish()
    is_list = [isinstance(each, TensorSequence) for each in choice.yielded[0]]
    if not node.main.takes_open_extents or not _stack_sequences(node, choice):
        return None
    if any((a.rank, a.dtype) != (b.rank, b.dtype) for a, b in zip(*choice.yielded, strict=True)):
        return None
    choice.lift_definitions()
    shapes = [_chosen_shape(node, flag, *pair) for pair in zip(*choice.yielded, strict=True)]
    for draft, tensors in zip(choice.drafts, choice.yielded, strict=True):
        with draft.entered():
            tensors[:] = map(_yielded_as, tensors, shapes)
    return [
        TensorSequence.holding([Stack(each)], each.dtype) if was_list else each
        for each, was_list in zip(choice.finish(), is_list, strict=True)
    ]


def _yielded_as(tensor: Tensor, shape: Shape) -> Tensor:
    """A cast leaves a concat in sight of the memory planner, which may extend a cache in place."""
    concat = Concat.of(tensor.producer)
    if concat and tensor.shape != shape and is_open(tensor.shape[concat.axis]):
        return respell(tensor, shape)
    return with_shape(tensor, shape)


def _stack_sequences(node: Node, choice: Choice) -> bool:
    """Has the branches yield each sequence as one stack. False if they cannot."""
    for position, pair in enumerate(zip(*choice.yielded, strict=True)):
        if not has_sequence(pair):
            continue
        stacks: list[Tensor | None] = []
        for draft, sequence in zip(choice.drafts, pair, strict=True):
            if not isinstance(sequence, TensorSequence):
                return False
            with draft.entered():
                stack = as_one_stack(node, all_parts(node, sequence))
            if sequence.parts and not stack:
                return False
            stacks.append(stack.rows if stack else None)
        if (model := stacks[0] or stacks[1]) is None:
            return False
        for draft, tensors, rows in zip(choice.drafts, choice.yielded, stacks, strict=True):
            with draft.entered():
                tensors[position] = rows or empty((0,) * model.rank, model.dtype)
    return True


def _chosen_shape(node: Node, flag: Tensor, then: Tensor, otherwise: Tensor) -> Shape:
    def extent(first: Extent, second: Extent) -> Extent:
        if node.known.proves(equal(first, second)):
            return first
        # A branch's extent may be negative at sizes that the branch refuses.
        first, second = (node.known.most(0, each) for each in (first, second))
        return node.shortened(second + (first - second) * node.measure(flag, 1))

    return tuple(map(extent, then.shape, otherwise.shape))


def known_value(node: Node, scalar: Tensor) -> int | None:
    array = node.main.folder.fold(scalar)
    return None if array is None else int(array.item())


def formula_of(node: Node, scalar: Tensor) -> Extent | None:
    """None if it depends on data."""
    if (known := known_value(node, scalar)) is not None or not node.main.sizes.names:
        return known
    (value,) = node.formulas(scalar)
    return None if isinstance(value, Unknown) else as_extent(value)


def truth_of(node: Node, flag: Tensor) -> Truth | None:
    if (value := formula_of(node, flag)) is None:
        return None
    if node.known.proves(holds := value > 0):
        return True
    return False if node.known.proves(negated(holds)) else holds
