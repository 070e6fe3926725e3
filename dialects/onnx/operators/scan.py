"""Scan, and opset 8's form of it, which has a batch axis and a length for each sequence."""

from collections.abc import Sequence
from functools import partial

from stepwell.dialects.ir.tensor import Tensor, filled
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.graph import inline
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.iteration import checked_lengths, scan
from stepwell.dialects.onnx.regions import Rows, Walk, choose, like_if_equal
from stepwell.dialects.scalar import Const, Expr, Index, at_least


@converts("Scan")
def scan_graph(node: Node) -> list[Tensor]:
    is_batched = node.opset < 9
    operands = [node.input(position) for position in range(is_batched, len(node.operands))]
    sequences, results = node.attribute("num_scan_inputs"), len(node.attribute("body").output)
    if not 0 <= (carried := len(operands) - sequences) <= results or sequences < 1:
        node.invalid(f"num_scan_inputs is {sequences}, which does not suit its inputs and body")
    form = _batched if is_batched else _plain
    finals, stacks = form(node, operands[:carried], operands[carried:])
    return finals + stacks


def _plain(
    node: Node, initial: list[Tensor], sequences: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    walked = _walked(node, "scan_input", sequences, added_axes=0)
    return scan(node, initial, walked, partial(_step, node))


def _step(node: Node, states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], Rows]:
    results = inline(node, node.attribute("body"), states + rows)
    made = results[len(states) :]
    return results[: len(states)], _walked(node, "scan_output", made, added_axes=1)


def _walked(node: Node, prefix: str, tensors: list[Tensor], added_axes: int) -> Rows:
    axes = _one_each(node, f"{prefix}_axes", tensors)
    directions = _one_each(node, f"{prefix}_directions", tensors)
    return [
        (tensor, Walk(node.axis(axis, tensor.rank + added_axes), bool(direction)))
        for tensor, axis, direction in zip(tensors, axes, directions, strict=True)
    ]


def _one_each(node: Node, name: str, tensors: list[Tensor]) -> list[int]:
    listed: list[int] = node.attribute(name) or [0] * len(tensors)
    if len(listed) != len(tensors):
        node.invalid(f"{name} must have {len(tensors)} entries, not {len(listed)}")
    if name.endswith("directions") and not {0, 1}.issuperset(listed):
        node.invalid(f"{name} must be 0 or 1 each, not {listed}")
    return listed


def _batched(
    node: Node, initial: list[Tensor], sequences: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """A loop over the batch, around a loop over each of its sequences."""
    if any(t.rank < 1 for t in initial) or any(t.rank < 2 for t in sequences):
        node.invalid("its states need a batch axis, and its sequences a time axis too")
    walks = [Walk(0, bool(each)) for each in _one_each(node, "directions", sequences)]
    given, (batch, steps) = node.optional(0), sequences[0].shape[:2]
    for other in sequences[1:]:
        node.require_equal(other.shape[1:2], [steps], "its sequences must have one length")
    lengths = [checked_lengths(node, given, batch, steps)] if given else []

    def one_of_the_batch(_: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], Rows]:
        length = rows.pop() if lengths else None
        states, walked = rows[: len(initial)], list(zip(rows[len(initial) :], walks, strict=True))
        if length:
            finals, stacks = _scan_prefix(node, states, walked, length)
        else:
            finals, stacks = scan(node, states, walked, partial(_step, node))
        return [], [(each, Walk()) for each in finals + stacks]

    batched = [(each, Walk()) for each in initial + sequences + lengths]
    return scan(node, [], batched, one_of_the_batch)


def _scan_prefix(
    node: Node, initial: list[Tensor], sequences: Rows, length: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Only the first `length` iterations run the body. The others' rows are zeros."""

    def reversed_prefix(sequence: Tensor) -> Tensor:
        def element(at: Point) -> Expr:
            return sequence[at_least(length[()] - 1 - Index(at[0]), 0), *at[1:]]

        return compute(sequence.shape, element)

    def step(states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], Rows]:
        runs, made = rows.pop(), list[Tensor]()

        def run() -> Sequence[Tensor]:
            made.extend(inline(node, node.attribute("body"), states + rows))
            for number, state in enumerate(states):
                made[number] = like_if_equal(node.main, made[number], state.shape)
            return made

        def skip() -> Sequence[Tensor]:
            return states + [filled(t.shape, Const(0, t.dtype)) for t in made[len(states) :]]

        if (results := choose(node.main, runs, run, skip)) is None:
            node.invalid("its body changes the shape of a state")
        return results[: len(states)], [(row, Walk()) for row in results[len(states) :]]

    ordered = [reversed_prefix(each) if walk.backwards else each for each, walk in sequences]
    running = compute(ordered[0].shape[:1], lambda at: Index(at[0]) < length[()])
    return scan(node, initial, [(each, Walk()) for each in [*ordered, running]], step)
