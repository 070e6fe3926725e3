"""Builds branches and loops for converters, and passes on the status of the checks inside them.

A body is converted before its op exists, since only then are its results' types known. A body
that is given up stays behind as an unused op, which is erased with the other dead code.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects.builtin import INT32, INT64, Shape, create, is_used
from stepwell.dialects.ir import affine, control
from stepwell.dialects.ir.control import Row
from stepwell.dialects.ir.tensor import Concat, Slice, Tensor, empty, filled, reshape
from stepwell.dialects.linalg import compute
from stepwell.dialects.onnx.conversion.builder import MainBuilder, latest_status
from stepwell.dialects.onnx.conversion.sequence import has_sequence
from stepwell.dialects.scalar import Const, compare


@dataclass(frozen=True)
class Walk:
    """How a loop goes through a tensor: one row in each iteration."""

    axis: int = 0
    backwards: bool = False

    def with_axis(self, row: Shape, extent: int) -> Shape:
        return (*row[: self.axis], extent, *row[self.axis :])

    def without_axis(self, whole: Shape) -> Shape:
        return (*whole[: self.axis], *whole[self.axis + 1 :])

    def row(self, sequence: Tensor, iteration: int) -> Tensor:
        """For a loop that is unrolled, as is `stack`."""
        shape, starts = self.without_axis(sequence.shape), [0] * sequence.rank
        last = sequence.shape[self.axis] - 1
        starts[self.axis] = last - iteration if self.backwards else iteration
        part = Slice(sequence, tuple(starts), self.with_axis(shape, 1), (1,) * sequence.rank)
        return reshape(part.build(), shape)

    def stack(self, rows: Sequence[Tensor]) -> Tensor:
        parts = tuple(reshape(row, self.with_axis(row.shape, 1)) for row in rows)
        return Concat(parts[::-1] if self.backwards else parts, self.axis).build()


def are_alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether one value can stand for either. A sequence is no value of the IR."""
    types = [[(each.shape, each.dtype) for each in tensors] for tensors in (first, second)]
    return types[0] == types[1] and not has_sequence([*first, *second])


def iteration_number(number: int) -> Tensor:
    return filled((), Const(number, INT64))


def choose(
    main: MainBuilder, flag: Tensor, *branches: Callable[[], Sequence[Tensor]]
) -> list[Tensor] | None:
    """The results of the first branch where the scalar `flag` is set, and else of the second.

    None if their shapes differ.
    """
    drafts, yielded = [_Draft(main) for _ in branches], []
    for draft, branch in zip(drafts, branches, strict=True):
        with draft.entered():
            yielded.append(list(branch()))
    if not are_alike(*yielded):
        return None
    has_checks = any(draft.checks for draft in drafts)
    for draft, tensors in zip(drafts, yielded, strict=True):
        if has_checks:
            with draft.entered():
                tensors.append(latest_status(draft.checks or [_no_fault()]))
        control.close(draft.block, [tensor.value for tensor in tensors])
    op = control.if_op(flag.value, [tensor.value.type for tensor in yielded[0]])
    for draft, region in zip(drafts, op.regions, strict=True):
        draft.block.append_to(region)
    results = _like(yielded[0], op.results)
    if has_checks:
        main.add_status(results.pop())
    return results


class LoopBuilder:
    """Compute from `states` within `body()`, then finish with `repeat` or `repeat_while`.

    `number` is a scalar that counts the iterations from 0.
    """

    def __init__(self, main: MainBuilder, initial: Sequence[Tensor]) -> None:
        self._main, self._draft = main, _Draft(main)
        self._index = self._draft.add_argument(ir.IndexType.get())
        self._initial = [iteration_number(0), *initial]
        self._carried: list[_Carried] = []
        self._arguments = list(map(self._argument_like, self._initial))
        self.number, *self.states = self._arguments

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        with self._draft.entered(), self._main.in_iteration(self.number):
            yield

    @functools.cached_property
    def next_number(self) -> Tensor:
        with self.body():
            return compute((), lambda _: self.number[()] + 1)

    def row(self, sequence: Tensor, walk: Walk) -> Tensor:
        """This iteration's. Only a loop that ends with `repeat` has rows."""
        shape = walk.without_axis(sequence.shape)
        if not sequence.size:
            return empty(shape, sequence.dtype)
        with ir.InsertionPoint.at_block_begin(self._draft.block):
            row = self._row(sequence, walk).read()
        return reshape(row, shape)

    def repeat(
        self, count: int, updated: Sequence[Tensor], rows: Sequence[tuple[Tensor, Walk]] = ()
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The last states, and a stack for each of `rows`."""
        stacks = [empty(walk.with_axis(row.shape, count), row.dtype) for row, walk in rows]
        if not count:
            return self._initial[1:], stacks
        counts = is_used(self.number.value) or self.number in [*updated, *(row for row, _ in rows)]
        _, *finals = self._carry_states([self.next_number if counts else self.number, *updated])
        with self.body():
            parts = [reshape(row, walk.with_axis(row.shape, 1)) for row, walk in rows]
            for position, (part, (_, walk)) in enumerate(zip(parts, rows, strict=True)):
                if part.size:
                    so_far = self._argument_like(blank := stacks[position])
                    written = replace(blank, value=self._row(so_far, walk).write(part))
                    stacks[position] = self._carry(blank, so_far, written)
        outside = self._finish(lambda initial: control.for_op(count, initial))
        return list(map(outside, finals)), list(map(outside, stacks))

    def repeat_while(
        self, starts: Tensor, goes_on: Tensor, updated: Sequence[Tensor], limit: int | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The number of iterations, and the last states.

        `starts` and `goes_on` are boolean scalars. With a `limit`, the caller promises that the
        second is false after so many iterations; a GPU needs that promise.
        """
        self._draft.block.erase_argument(0)
        trips, *finals = self._carry_states([self.next_number, *updated])
        if self._draft.checks:
            goes_on = self._unless_at_fault(goes_on)
        place = len(self._carried)
        self._carry(starts, self._argument_like(starts), goes_on)
        outside = self._finish(lambda initial: control.while_op(lambda s: s[place], initial, limit))
        return outside(trips), list(map(outside, finals))

    def _unless_at_fault(self, goes_on: Tensor) -> Tensor:
        """A search that walks off the end of a tensor would read its last element for ever."""
        with self.body():
            status = latest_status(self._draft.checks)
            self._draft.checks[:] = [status]
            return compute((), lambda _: goes_on[()] & compare("eq", status[()], 0))

    def _argument_like(self, tensor: Tensor) -> Tensor:
        return replace(tensor, value=self._draft.add_argument(tensor.value.type))

    def _row(self, sequence: Tensor, walk: Walk) -> Row:
        index, last = affine.loop(0), sequence.shape[walk.axis] - 1
        position = control.index_of(last - index if walk.backwards else index, [self._index])
        return Row(sequence, walk.axis, position)

    def _carry(self, initial: Tensor, state: Tensor, updated: Tensor) -> Tensor:
        self._carried.append(_Carried(initial, state, updated))
        return state

    def _carry_states(self, updated: Sequence[Tensor]) -> list[Tensor]:
        """One that never changes is not carried, so that a weight is still known for one."""
        return [
            initial if new == state else self._carry(initial, state, new)
            for initial, state, new in zip(self._initial, self._arguments, updated, strict=True)
        ]

    def _finish(self, make: Callable[[list[ir.Value]], ir.Operation]) -> Callable[[Tensor], Tensor]:
        """Gives a function from each carried state to its last value."""
        status = self._carry_status()
        states = [each.state for each in self._carried]
        if not states:
            return lambda tensor: tensor
        control.close(self._draft.block, [each.updated.value for each in self._carried])
        for initial, state in zip(self._initial, self._arguments, strict=True):
            if state not in states:
                state.value.replace_all_uses_with(initial.value)
        kept = {self._index, *(state.value for state in states)}
        op = make([each.initial.value for each in self._carried])
        last = dict(zip(states, _like(states, op.results), strict=True))
        for position, argument in reversed(list(enumerate(self._draft.block.arguments))):
            if argument not in kept:
                self._draft.block.erase_argument(position)
        self._draft.block.append_to(op.regions[len(op.regions) - 1])
        if status:
            self._main.add_status(last[status])
        return lambda tensor: last.get(tensor, tensor)

    def _carry_status(self) -> Tensor | None:
        if not self._draft.checks:
            return None
        status = self._argument_like(initial := _no_fault())
        with self.body():
            return self._carry(initial, status, latest_status([status, *self._draft.checks]))


@dataclass(frozen=True)
class _Carried:
    initial: Tensor
    state: Tensor
    updated: Tensor


class _Draft:
    def __init__(self, main: MainBuilder) -> None:
        holder = create("scf.execute_region", [], [ir.IndexType.get()], regions=1)
        self.block, self._main = holder.regions[0].blocks.append(), main
        self.checks: list[Tensor] = []

    def add_argument(self, argument_type: ir.Type) -> ir.Value:
        return self.block.add_argument(argument_type, ir.Location.current)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with ir.InsertionPoint(self.block), self._main.checks_into(self.checks):
            yield


def _no_fault() -> Tensor:
    return filled((), Const(0, INT32))


def _like(tensors: Sequence[Tensor], values: Sequence[ir.Value]) -> list[Tensor]:
    return [replace(tensor, value=value) for tensor, value in zip(tensors, values, strict=True)]
