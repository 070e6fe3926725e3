"""Loops over sequences: one scf.for where every iteration has the same shapes, else unrolled."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from stepwell.dialects.builtin import INT64
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.subscripts import clamped
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.onnx.conversion.cuts import RegionValueError
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.dialects.onnx.regions import LoopBuilder, Walk, are_alike, iteration_number

Rows: TypeAlias = Sequence[tuple[Tensor, Walk]]
Step: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Rows]]
"""From the states and a row of each sequence, to the next states and the rows to be stacked."""

_MOST_UNROLLED = 1000


def scan(
    node: Node, initial: Sequence[Tensor], sequences: Rows, step: Step
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states, and the stacks."""
    lengths = {sequence.shape[walk.axis] for sequence, walk in sequences}
    if len(lengths) != 1:
        node.invalid(f"its sequences must have one length, not {sorted(lengths)}")
    if (count := lengths.pop()) != 1:
        loop = LoopBuilder(node.main, initial)
        with contextlib.suppress(RegionValueError):
            with loop.body():
                updated, rows = step(loop.states, [loop.row(*each) for each in sequences])
            if not count or are_alike(initial, updated):
                return loop.repeat(count, updated, rows)
    if not count:
        node.unsupported("an empty sequence, with shapes that depend on it,", "Give it a row")
    states, history = list(initial), []
    for number in itertools.islice(unrolled_trips(node), count):
        with node.main.in_iteration(iteration_number(number)):
            updated, rows = step(states, [walk.row(each, number) for each, walk in sequences])
        states = list(updated)
        history.append(rows)
    return states, stacks_of(node, history)


def unrolled_trips(node: Node) -> Iterator[int]:
    yield from range(_MOST_UNROLLED)
    node.unsupported(
        f"a loop of over {_MOST_UNROLLED} iterations whose shapes depend on the iteration",
        "Keep its shapes fixed, for example by indexing with Gather in place of Slice",
    )


def stacks_of(node: Node, history: Sequence[Rows]) -> list[Tensor]:
    """Join the rows of an unrolled loop's iterations."""
    stacks = []
    for column in zip(*history, strict=True):
        rows, walk = [row for row, _ in column], column[0][1]
        if not are_alike(rows[:-1], rows[1:]):
            node.invalid("a scan output differs in shape or type from one iteration to the next")
        stacks.append(walk.stack(rows))
    return stacks


def checked_lengths(node: Node, lengths: Tensor, batch: int, steps: int) -> Tensor:
    """The length of each sequence of a batch, from 0 to `steps`, whatever `lengths` holds."""
    if lengths.shape != (batch,):
        node.invalid(f"sequence_lens has shape {list(lengths.shape)}, but the batch is {batch}")
    node.check(lengths, lambda n: (n >= 0) & (n <= steps), f"a length is outside [0, {steps}]")
    return node.map(lambda n: clamped(cast(n, INT64), steps + 1), lengths)
