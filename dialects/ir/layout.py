"""Where the elements of a tensor lie in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from stepwell.dialects.builtin import Shape
from stepwell.dialects.extents import Extent, Symbolic, exceeds_one
from stepwell.dialects.ir.tensor import reshape_groups

Order: TypeAlias = tuple[int, ...]
"""A tensor's axes, from the outermost in memory to the innermost."""

T = TypeVar("T")


def permuted(values: Sequence[T], order: Order) -> tuple[T, ...]:
    """One value for each axis, rearranged into memory order."""
    return tuple(values[axis] for axis in order)


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def moved_last(axis: int, rank: int) -> Order:
    return (*(other for other in range(rank) if other != axis), axis)


@functools.lru_cache(maxsize=1024)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(map(_not_zero, shape[axis + 1 :])) for axis in range(len(shape)))


def _not_zero(extent: Extent) -> Extent:
    """Where an open extent is 0, no element is reached, whatever the strides are."""
    return extent if isinstance(extent, Symbolic) else max(1, extent)


@dataclass(frozen=True)
class Strided:
    """A shape with a stride, in elements, for each axis."""

    shape: Shape
    strides: Shape

    def __post_init__(self) -> None:
        # An axis of extent 1 has no real stride. Giving it the row-major one makes equal
        # layouts compare equal.
        strides, packed = list(self.strides), 1
        for axis in reversed(range(len(strides))):
            if self.shape[axis] == 1:
                strides[axis] = packed
            packed = strides[axis] * _not_zero(self.shape[axis])
        object.__setattr__(self, "strides", tuple(strides))

    @staticmethod
    def contiguous(shape: Shape) -> Strided:
        return Strided(shape, row_major_strides(shape))

    @property
    def is_contiguous(self) -> bool:
        return self.strides == row_major_strides(self.shape)

    @property
    def span(self) -> int:
        """The distance from the first element to just past the last."""
        return _span(self)

    def offset(self, point: Sequence[int]) -> int:
        return sum(index * stride for index, stride in zip(point, self.strides, strict=True))

    def reshaped(self, shape: Shape) -> Strided | None:
        """The same memory under another shape; None where merged axes have gaps between them."""
        if self.is_contiguous:
            return Strided.contiguous(shape)
        strides = [1] * len(shape)
        for old, new in reshape_groups(self.shape, shape):
            real = [axis for axis in old if exceeds_one(self.shape[axis])] or old
            step = self.strides[real[-1]]
            packed = row_major_strides(tuple(self.shape[axis] for axis in real))
            if [self.strides[axis] for axis in real] != [stride * step for stride in packed]:
                return None
            for axis, stride in zip(
                new, row_major_strides(permuted(shape, tuple(new))), strict=True
            ):
                strides[axis] = stride * step
        return Strided(shape, tuple(strides))


@functools.lru_cache(maxsize=1024)
def _span(layout: Strided) -> int:
    return 0 if 0 in layout.shape else 1 + layout.offset([extent - 1 for extent in layout.shape])
