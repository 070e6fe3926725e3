"""Lays a constant matrix's fields out in panels, and reads an element back from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepwell.dialects.builtin import INT16, INT32, DType, Shape
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine, ceil_div
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Generic, Reduction
from stepwell.dialects.scalar import Apply, Expr, Index, arithmetic, map_indices
from stepwell.dialects.views.fields import Field

Column = Affine | Expr
"""An expression where it comes from data."""


@dataclass(frozen=True)
class PackedField:
    """`tensor[column floordiv width, word, column mod width, depth mod group]`.

    Codes of less than a byte share a word with those of the next steps of the depth. So one load
    gives a vector of columns for several steps, and a shift picks each.
    """

    field: Field
    shape: Shape
    width: int
    dot_group: int = 1
    """How many steps of the depth lie side by side, for a dot instruction."""

    @property
    def group(self) -> int:
        return self.dot_group if self.field.run == 1 else 1

    @property
    def word(self) -> DType:
        if self.field.value.dtype.kind == "f":
            return self.field.value.dtype
        if self.field.bits < 8 and self.field.run == 1:
            return INT32 if self.group == 1 else INT16
        return np.dtype(f"i{max(1, self.field.bits // 8)}")

    @property
    def codes(self) -> int:
        """In a word."""
        return 8 * self.word.itemsize // self.field.bits if self.field.run == 1 else 1

    def is_laid_out_as(self, other: "PackedField") -> bool:
        return (self.width, self.group) == (other.width, other.group)

    def build(self) -> Tensor:
        field, (columns, depth) = self.field, self.shape
        words = ceil_div(depth, field.run * self.codes * self.group)
        panels, width = (ceil_div(columns, self.width), self.width) if field.has_columns else (1, 1)
        shape = (panels, words, width, *[self.group] * (self.group > 1))
        panel, word, lane, *member = affine.loops(len(shape))
        number = affine.loop(len(shape)) * (self.codes > 1)
        step = ((word * self.codes + number) * self.group + sum(member)) * field.run
        point = (panel * width + lane) % columns, step % depth  # what is rounded up repeats
        value = Generic((), field.value).body_at(point)
        value = map_indices(value, lambda index: index.simplify((*shape, self.codes)))
        stored = _resized(value - field.offset if field.offset else value, self.word)
        if self.codes == 1:
            return Generic(shape, stored).build()
        shifted = (stored & self._mask) << self._shift(number)
        return Generic(shape, shifted, (self.codes,), Reduction.of("add", self.word)).build()

    def element(self, tensor: Tensor, column: Column, depth: Affine, dtype: DType) -> Expr:
        field, step = self.field, depth // self.field.run
        panel, lane = _divided(column, self.width) if field.has_columns else (0, 0)
        word = step // (self.codes * self.group) if tensor.shape[1] > 1 else 0
        value = tensor[(panel, word, lane, step % self.group)[: tensor.rank]]
        if self.codes > 1:
            value = self._code_of(value, step // self.group % self.codes)
        if dtype.kind == "f":
            return value
        value = _resized(value, dtype, field.is_signed or self.codes > 1)
        return value + field.offset if field.offset else value

    @property
    def _mask(self) -> int:
        return (1 << self.field.bits) - 1

    def _shift(self, codes: Affine) -> Expr:
        return cast(Index(codes * self.field.bits), self.word)

    def _code_of(self, word: Expr, number: Affine) -> Expr:
        if self.field.is_signed:
            top = word << self._shift(self.codes - 1 - number)
            return top >> (self.codes - 1) * self.field.bits
        return word >> self._shift(number) & self._mask


def _divided(column: Column, width: int) -> Sequence[Column]:
    if isinstance(column, Affine):
        return column // width, column % width
    return column / width, arithmetic("rem", column, width)


def _resized(value: Expr, dtype: DType, is_signed: bool = True) -> Expr:
    if is_signed or dtype.itemsize <= value.dtype.itemsize:
        return cast(value, dtype)
    return Apply("arith.extui", (value,), dtype)
