"""Axes that come as data. They decide extents and not the rank, so one program takes them all."""

import math
from collections.abc import Sequence

from stepwell.dialects.builtin import INT64
from stepwell.dialects.extents import Extent, equal, hint, is_open
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.dialects.scalar import Const, Expr, Index, compare, number, select

_NOT_UNITS = "its axes do not all have extent 1"


class ComputedAxes:
    def __init__(self, node: Node, listed: Tensor, rank: int) -> None:
        self._node, self._listed, self._rank = node, reshape(listed, [listed.size]), rank
        fault = f"an axis is out of range for {rank} dimensions"
        node.check(listed, lambda axis: (axis >= -rank) & (axis < rank), fault)
        self._counts = self._gathered(compute([listed.size], lambda _: Const(1, INT64)))
        self.count = listed.size

    @staticmethod
    def of(node: Node, position: int, rank: int) -> "ComputedAxes | None":
        """None where the operand is absent, or its axes are known."""
        listed = node.optional(position)
        if listed is None or not rank or not node.main.takes_open_extents:
            return None
        if is_open(listed.size) or not all(isinstance(n, int) for n in node.formulas(listed)):
            return ComputedAxes(node, listed, rank)
        return None

    def has(self, axis: int) -> Expr:
        return self._counts[axis] > 0

    def require_distinct(self) -> None:
        self._node.check(self._counts, lambda count: count <= 1, "an axis is named twice")

    def by_axis(self, values: Tensor, default: int) -> Tensor:
        """From a value for each of these axes, to one for every axis."""
        problem = f"{values.size} values do not suit {self.count} axes"
        self._node.require(equal(values.size, self.count), problem)
        given = self._gathered(reshape(values, [self.count]))
        return compute(given.shape, lambda at: select(self._counts[at] > 0, given[at], default))

    def extent(self, value: Expr, typical: Extent) -> Extent:
        return self._node.measure(compute((), lambda _: value), hint(typical))

    def squeezed(self, tensor: Tensor) -> Tensor:
        """Without these axes, which must have extent 1."""
        distinct = self.extent(self._rank - self._others_before(self._rank), self.count)
        self._node.assume(equal(distinct, self.count), "the rank depends on its axes")
        moves = [(axis, number(extent, INT64)) for axis, extent in enumerate(tensor.shape)]
        wider = _sum([cast(self.has(a) & compare("ne", extent, 1), INT64) for a, extent in moves])
        self._node.check(compute((), lambda _: wider), lambda count: count < 1, _NOT_UNITS)
        shape = [
            self.extent(_sum([self._if_other(axis, n, extent) for axis, extent in moves]), like)
            for n, like in enumerate(tensor.shape[self.count :])
        ]
        return self._reshaped(tensor, shape, _NOT_UNITS)

    def unsqueezed(self, tensor: Tensor) -> Tensor:
        """With these axes put in."""
        self.require_distinct()
        moves = [(n, number(extent, INT64)) for n, extent in enumerate(tensor.shape)]
        others = [_sum([self._if_other(a, *move) for move in moves]) for a in range(self._rank)]
        shape = [self.extent(select(self.has(a), 1, other), 1) for a, other in enumerate(others)]
        return self._reshaped(tensor, shape, "its axes do not suit the input")

    def folded(self, tensor: Tensor) -> Tensor:
        """With three axes: those before the only one of these, that one, and those after it."""
        self._node.require(equal(self.count, 1), f"there must be one axis, not {self.count}")
        products: list[Expr] = [Const(1, INT64)] * 3
        for axis, extent in enumerate(tensor.shape):
            place = select(self._others_before(axis) < axis, 2, cast(self.has(axis), INT64))
            for n in range(3):
                products[n] *= select(compare("eq", place, n), number(extent, INT64), 1)
        typical = 1, tensor.shape[-1], 1
        return reshape(tensor, list(map(self.extent, products, typical)))

    def _gathered(self, values: Tensor) -> Tensor:
        def term(at: Point, entry: Point) -> Expr:
            given = cast(self._listed[entry], INT64)
            axis = select(given < 0, given + self._rank, given)
            return select(compare("eq", axis, Index(at[0])), cast(values[entry], INT64), 0)

        return reduce("add", [self._rank], values.shape, term)

    def _others_before(self, end: int) -> Expr:
        return _sum([cast(~self.has(axis), INT64) for axis in range(end)])

    def _if_other(self, axis: int, position: int, value: Expr) -> Expr:
        """`value` if `axis` has that position among those that are not listed, and else 0."""
        is_there = ~self.has(axis) & compare("eq", self._others_before(axis), position)
        return select(is_there, value, 0)

    def _reshaped(self, tensor: Tensor, shape: Sequence[Extent], problem: str) -> Tensor:
        self._node.require(equal(math.prod(shape), tensor.size), problem)
        return reshape(tensor, shape)


def _sum(terms: Sequence[Expr]) -> Expr:
    return sum(terms, Const(0, INT64))
