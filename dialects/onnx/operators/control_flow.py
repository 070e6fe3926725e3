"""If and Loop.

Where a body's shapes are fixed, it is the region of an scf op. Where they are not, the converter
asks for the conditions' values, and inlines the branch or the iterations that will run.
"""

import contextlib
from dataclasses import dataclass
from functools import partial

import onnx

from stepwell.dialects.builtin import BOOL, INT64, DType
from stepwell.dialects.ir.tensor import Tensor, empty, filled, reshape
from stepwell.dialects.onnx.conversion.cuts import RegionValueError, value_and_results, value_of
from stepwell.dialects.onnx.conversion.graph import inline
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.iteration import Rows, stacks_of, unrolled_trips
from stepwell.dialects.onnx.loading.types import to_dtype
from stepwell.dialects.onnx.regions import LoopBuilder, Walk, are_alike, choose, iteration_number
from stepwell.dialects.scalar import Const
from stepwell.runtime.errors import ModelError

# A body may be wrong for these shapes and constants, and harmless because it never runs.
_NOT_A_REGION = (RegionValueError, ModelError)


@converts("If")
def if_(node: Node) -> list[Tensor]:
    flag = _scalar(node, node.input(), BOOL, "the condition")
    graphs = [node.attribute(name) for name in ("then_branch", "else_branch")]
    if any(len(graph.output) != len(node.proto.output) for graph in graphs):
        node.invalid(f"each branch must have the node's {len(node.proto.output)} outputs")
    branches = [partial(inline, node, graph, ()) for graph in graphs]
    if _known(node, flag) is None:
        with contextlib.suppress(*_NOT_A_REGION):
            if results := choose(node.main, flag, *branches):
                return results
    return branches[not _asked(node, node.input())]()


@converts("Loop")
def loop(node: Node) -> list[Tensor]:
    converter = _Loop(node)
    if _known(node, converter.starts) != 0 and (draft := converter.draft()):
        return converter.rolled(draft)
    return converter.unrolled()


@dataclass(frozen=True)
class _Iteration:
    goes_on: Tensor
    updated: list[Tensor]
    rows: Rows


@dataclass(frozen=True)
class _Draft:
    builder: LoopBuilder
    iteration: _Iteration


class _Loop:
    def __init__(self, node: Node) -> None:
        self._node, self._graph = node, node.attribute("body")
        self._initial = [node.input(position) for position in range(2, len(node.operands))]
        limit, condition = node.optional(0), node.optional(1)
        self._limit = limit and _scalar(node, limit, INT64, "the trip count")
        self.starts = _scalar(node, condition or _true(), BOOL, "the condition")
        if not max(len(self._initial), len(node.proto.output)) < len(self._graph.output):
            node.invalid("its body must give a condition, each state and each scan output")
        self._stacked = range(len(self._initial), len(node.proto.output))

    def draft(self) -> _Draft | None:
        """The body as a region, if all its iterations have the same shapes."""
        builder = LoopBuilder(self._node.main, self._initial)
        with contextlib.suppress(*_NOT_A_REGION), builder.body():
            iteration = self._iteration(builder.number, builder.states)
            if are_alike(self._initial, iteration.updated):
                return _Draft(builder, iteration)
        return None

    def rolled(self, draft: _Draft) -> list[Tensor]:
        node, limit = self._node, _known(self._node, self._limit) if self._limit else None
        stops_early = not _known(node, draft.iteration.goes_on)
        if any(map(node.wants_output, self._stacked)):  # whose shapes hold the trip count
            if self._limit and not stops_early:
                runs = not node.optional(1) or _asked(node, node.input(1))
                return self._counted(draft, _asked(node, node.input(0)) if runs else 0)
            with node.main.checks_into([]):  # the loop that follows makes the same checks
                trips, _ = self._conditional(draft, limit)
            count, again = _asked(node, trips), self.draft()
            return self._counted(again, count) if again else self.unrolled()
        if limit is None or stops_early:
            return self._conditional(draft, limit)[1]
        if _known(node, self.starts):
            return self._counted(draft, limit)

        def states() -> list[Tensor]:
            return self._counted(draft, limit)[: len(self._initial)]

        return choose(node.main, self.starts, states, lambda: self._initial) or []

    def unrolled(self) -> list[Tensor]:
        node, states, history = self._node, self._initial, list[Rows]()
        limit = _asked(node, node.input(0)) if self._limit else None
        goes_on, trips = node.optional(1) or self.starts, unrolled_trips(node)
        while limit is None or len(history) < limit:
            flag, states = value_and_results(node.main.folder, goes_on, states, node.label)
            if not flag.item():
                break
            with node.main.in_iteration(number := iteration_number(next(trips))):
                iteration = self._iteration(number, states)
            goes_on, states = iteration.goes_on, iteration.updated
            history.append(iteration.rows)
        stacks = stacks_of(node, history) if history else map(self._no_rows, self._stacked)
        return [*states, *stacks]

    def _iteration(self, number: Tensor, states: list[Tensor]) -> _Iteration:
        """An iteration runs only where the condition holds, so its body is given `true`."""
        scalars = [
            reshape(tensor, [1] * len(value.type.tensor_type.shape.dim))
            for tensor, value in zip((number, _true()), self._graph.input, strict=False)
        ]
        flag, *results = inline(self._node, self._graph, [*scalars, *states])
        rows = [(results[position], Walk()) for position in self._stacked]
        goes_on = _scalar(self._node, flag, BOOL, "the body's condition")
        return _Iteration(goes_on, results[: len(states)], rows)

    def _counted(self, draft: _Draft, count: int) -> list[Tensor]:
        iteration = draft.iteration
        finals, stacks = draft.builder.repeat(max(count, 0), iteration.updated, iteration.rows)
        return finals + stacks

    def _conditional(self, draft: _Draft, known_limit: int | None) -> tuple[Tensor, list[Tensor]]:
        """The number of iterations that ran, and the last states."""
        node, builder, goes_on = self._node, draft.builder, draft.iteration.goes_on
        starts, limit = self.starts, self._limit
        if limit:
            with builder.body():
                done = builder.next_number
                goes_on = node.map(lambda flag, n, most: flag & (n < most), goes_on, done, limit)
            starts = node.map(lambda flag, most: flag & (most > 0), starts, limit)
        return builder.repeat_while(starts, goes_on, draft.iteration.updated, known_limit)

    def _no_rows(self, position: int) -> Tensor:
        """No iteration has shown a row's shape, so it is taken from the body's declaration."""
        declared: onnx.TypeProto.Tensor = self._graph.output[1 + position].type.tensor_type
        dtype = to_dtype(declared.elem_type, f"output {position} of {self._node.label}")
        return empty([0, *(max(each.dim_value, 0) for each in declared.shape.dim)], dtype)


def _true() -> Tensor:
    return filled((), Const(True, BOOL))


def _scalar(node: Node, tensor: Tensor, dtype: DType, what: str) -> Tensor:
    if tensor.size != 1 or tensor.dtype != dtype:
        node.invalid(f"{what} must be one {dtype}, not {tensor.dtype}{list(tensor.shape)}")
    return reshape(tensor, ())


def _known(node: Node, scalar: Tensor) -> int | None:
    array = node.main.folder.fold(scalar)
    return None if array is None else int(array.item())


def _asked(node: Node, scalar: Tensor) -> int:
    return int(value_of(node.main.folder, scalar, node.label).item())
