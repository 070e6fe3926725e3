"""NonMaxSuppression: a sort, and a loop that keeps one more box of every class in each trip."""

import math
from dataclasses import dataclass

from stepwell.dialects.algorithms.sorting import sorted_positions
from stepwell.dialects.builtin import INT32, INT64
from stepwell.dialects.extents import equal, is_open
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Subscript, Tensor, empty, filled, reshape
from stepwell.dialects.linalg import Point, compute, reduce, transpose
from stepwell.dialects.onnx.conversion.cuts import value_of
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common.compaction import (
    compact,
    coordinates,
    packed_rows,
    require_sortable,
)
from stepwell.dialects.onnx.regions import LoopBuilder
from stepwell.dialects.scalar import Const, Expr, Index, at_least, at_most, compare, number, select

_DROPPED, _UNDECIDED, _KEPT = range(3)
_FEWEST_CANDIDATES = 64


@converts("NonMaxSuppression")
def non_max_suppression(node: Node) -> Tensor:
    boxes, scores = node.input(0), node.input(1)
    problem = f"boxes {list(boxes.shape)} do not suit scores {list(scores.shape)}"
    node.require(scores.rank == 3, problem)
    node.require_equal(boxes.shape, (scores.shape[0], scores.shape[2], 4), problem)
    require_sortable(node, scores.shape[2])
    most_kept = _most_kept(node)
    if scores.is_empty or (isinstance(most_kept, Const) and most_kept.value <= 0):
        return empty((0, 3), INT64)
    order, states = _candidates(node, scores)
    states = _suppressed(node, _Boxes.of(node, boxes, order), states, most_kept)
    chosen, (order,) = compact(node, node.map(lambda s: compare("eq", s, _KEPT), states), [order])
    places = coordinates(chosen.positions(), order.shape)

    def triple(at: Point) -> Expr:
        box = order[[places[axis, at[1]] for axis in range(3)]]
        return select(Index(at[0]) < 2, places[at], box)

    return transpose(compute(places.shape, triple), [1, 0])


def _most_kept(node: Node) -> Expr:
    """Of each class. A GPU needs it as a number, to bound the loop."""
    if not node.main.takes_open_extents:
        return Const(node.scalar(2, default=0), INT64)
    given = _threshold(node, 2)
    return Const(0, INT64) if given is None else given


def _candidates(node: Node, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The best boxes of each class in order, and the state that each starts in."""
    if (threshold := _threshold(node, 4)) is None:
        order = sorted_positions(scores, descending=True)
        return order, filled(order.shape, Const(_UNDECIDED, INT32))
    passing = node.map(lambda score: select(score > threshold, score, -math.inf), scores)
    if node.main.takes_open_extents:
        return _sorted_once_packed(node, passing)
    order = sorted_positions(passing, _most_passing(node, passing), descending=True)

    def state(at: Point) -> Expr:
        passes = passing[*at[:2], order[at]] > -math.inf
        return select(passes, Const(_UNDECIDED, INT32), _DROPPED)

    return order, compute(order.shape, state)


def _sorted_once_packed(node: Node, passing: Tensor) -> tuple[Tensor, Tensor]:
    """Few of a detector's thousands of boxes pass the threshold, and only those are sorted."""
    *classes, _ = passing.shape
    counts = _counts(passing)
    largest = reduce("max", (), classes, lambda _, at: counts[at])
    width = node.measure(compute((), lambda _: at_least(largest[()], 0)))
    packed = packed_rows(compute(passing.shape, lambda at: passing[at] > -math.inf), width)

    def if_real(at: Point, then: Expr, otherwise: float) -> Expr:
        return select(cast(Index(at[2]), INT32) < counts[at[:2]], then, otherwise)

    scores = compute(packed.shape, lambda at: if_real(at, passing[*at[:2], packed[at]], -math.inf))
    places = sorted_positions(scores, descending=True)
    return (
        compute(packed.shape, lambda at: packed[*at[:2], places[at]]),
        compute(packed.shape, lambda at: if_real(at, Const(_UNDECIDED, INT32), _DROPPED)),
    )


def _counts(passing: Tensor) -> Tensor:
    *classes, count = passing.shape
    return reduce("add", classes, [count], lambda at, n: cast(passing[*at, *n] > -math.inf, INT32))


def _most_passing(node: Node, passing: Tensor) -> int:
    """A bound on the boxes of a class that pass the threshold, where sizes must be numbers.

    It rises by factors of four, so that it seldom calls for new code.
    """
    *classes, count = passing.shape
    if count <= 4 * _FEWEST_CANDIDATES:
        return count
    each = _counts(passing)

    def bound(_: Point, at: Point) -> Expr:
        rounded: Expr = Const(size := _FEWEST_CANDIDATES, INT32)
        while size < count:
            rounded, size = select(each[at] > size, min(4 * size, count), rounded), 4 * size
        return rounded

    return int(value_of(node.main.folder, reduce("max", (), classes, bound), node.label))


def _threshold(node: Node, position: int) -> Expr | None:
    if (tensor := node.optional(position)) is None:
        return None
    problem = f"input {position} must have one element, not shape {list(tensor.shape)}"
    node.require(equal(tensor.size, 1), problem)
    return node.element(reshape(tensor, ()) if is_open(tensor.size) else tensor)


@dataclass(frozen=True)
class _Boxes:
    """The least and the greatest coordinate of each candidate, along both axes."""

    low: list[Tensor]
    high: list[Tensor]

    @staticmethod
    def of(node: Node, boxes: Tensor, order: Tensor) -> "_Boxes":
        if (is_centred := node.attribute("center_point_box", 0)) not in (0, 1):
            node.invalid(f"center_point_box must be 0 or 1, not {is_centred}")

        def edges(axis: int, is_high: bool) -> Tensor:
            def edge(at: Point) -> Expr:
                first, second = (boxes[at[0], order[at], n] for n in (axis, axis + 2))
                if is_centred:
                    return first + second / 2 if is_high else first - second / 2
                return at_least(first, second) if is_high else at_most(first, second)

            return compute(order.shape, edge)

        return _Boxes(*([edges(axis, is_high) for axis in (0, 1)] for is_high in (False, True)))

    def picked(self, places: Tensor) -> "_Boxes":
        """One box of each class."""

        def pick(edges: Tensor) -> Tensor:
            last = edges.shape[2] - 1
            return compute(places.shape, lambda at: edges[*at, at_most(places[at], last)])

        return _Boxes(list(map(pick, self.low)), list(map(pick, self.high)))

    def spans(self, at: list[Subscript]) -> list[tuple[Expr, Expr]]:
        return [(low[at], high[at]) for low, high in zip(self.low, self.high, strict=True)]


def _overlap(first: list[tuple[Expr, Expr]], second: list[tuple[Expr, Expr]]) -> Expr:
    """Intersection over union. For boxes with no area it is NaN or 0, which suppress nothing."""
    shared = [
        at_least(at_most(high, other_high) - at_least(low, other_low), 0)
        for (low, high), (other_low, other_high) in zip(first, second, strict=True)
    ]
    areas = [(y[1] - y[0]) * (x[1] - x[0]) for y, x in (first, second)]
    intersection = shared[0] * shared[1]
    return intersection / (areas[0] + areas[1] - intersection)


def _suppressed(node: Node, boxes: _Boxes, states: Tensor, most_kept: Expr) -> Tensor:
    """Each trip keeps the best undecided box of each class, and drops those that overlap it."""
    limit = _threshold(node, 3)
    if limit is not None:
        node.check(node.input(3), lambda x: (x >= 0) & (x <= 1), "iou_threshold is outside [0, 1]")
    count = states.shape[2]
    loop = LoopBuilder(node.main, [states], count)
    with loop.body():
        updated = _after_one_trip(boxes, loop.states[0], 0 if limit is None else limit)
        is_left = reduce("max", (), updated.shape, lambda _, at: _is_undecided(updated[at]))
        goes_on = compute((), lambda _: is_left[()] & (loop.number[()] + 1 < most_kept))
    starts = compute((), lambda _: (most_kept > 0) & (number(states.size, INT64) > 0))
    trips = (
        min(int(most_kept.value), count)
        if isinstance(most_kept, Const) and not is_open(count)
        else None
    )
    _, (final,) = loop.repeat_while(starts, goes_on, [updated], trips)
    return final


def _after_one_trip(boxes: _Boxes, states: Tensor, limit: Expr | float) -> Tensor:
    *classes, count = states.shape

    def place(at: Point, n: Point) -> Expr:
        return select(_is_undecided(states[*at, *n]), cast(Index(n[0]), INT32), count)

    best = reduce("min", classes, [count], place)
    kept = boxes.picked(best)

    def state(at: Point) -> Expr:
        overlaps = _overlap(kept.spans([*at[:2]]), boxes.spans([*at])) > limit
        is_best = compare("eq", cast(Index(at[2]), INT32), best[at[:2]])
        decided = select(is_best, _KEPT, select(overlaps, _DROPPED, states[at]))
        return select(_is_undecided(states[at]), decided, states[at])

    return compute(states.shape, state)


def _is_undecided(state: Expr) -> Expr:
    return compare("eq", state, _UNDECIDED)
