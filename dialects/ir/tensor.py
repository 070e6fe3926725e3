"""Tensors, and the tensor dialect's ops that move data without computing."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import (
    INT64,
    DType,
    Shape,
    body,
    create,
    dtype_of,
    element_type,
    number_attribute,
    operations,
    producer,
    stored_dtype,
    to_attribute,
)
from stepwell.dialects.ir.affine import Affine, loop
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.scalar import Const, Expr, Index
from stepwell.runtime.memory import Array

Subscript: TypeAlias = Affine | int | Expr


@dataclass(frozen=True)
class Tensor:
    """An SSA tensor of static shape. Subscripting it gives a scalar expression."""

    value: ir.Value
    shape: Shape = field(compare=False)
    dtype: DType = field(compare=False)

    @staticmethod
    def of(value: ir.Value) -> Tensor:
        return Tensor(value, tuple(value.type.shape), dtype_of(value.type.element_type))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def producer(self) -> ir.Operation | None:
        return producer(self.value)

    def __getitem__(self, subscripts: Subscript | Sequence[Subscript]) -> Expr:
        """One element. A subscript computed from data must already be within bounds."""
        listed = subscripts if isinstance(subscripts, Sequence) else [subscripts]
        if len(listed) != self.rank:
            raise ValueError(f"{len(listed)} subscripts on a tensor of rank {self.rank}")
        return cast(Load(self, tuple(map(as_index, listed)), stored_dtype(self.dtype)), self.dtype)


def as_index(subscript: Subscript) -> Expr:
    return cast(subscript, INT64) if isinstance(subscript, Expr) else Index(Affine.of(subscript))


@dataclass(frozen=True)
class Load(Expr):
    """An element of a tensor."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Load(self.tensor, children, self.dtype)

    @functools.cached_property
    def map(self) -> tuple[Affine, ...] | None:
        """The indexing map; None for a gather, whose subscripts depend on data."""
        affine = tuple(index.affine for index in self.indices if isinstance(index, Index))
        return affine if len(affine) == len(self.indices) else None

    @property
    def is_identity(self) -> bool:
        """Whether loop n indexes axis n. An axis of extent 1 may be indexed by 0 instead."""
        sized = zip(self.map or (), self.tensor.shape, strict=False)
        return self.map is not None and all(
            index == loop(axis) or (extent == 1 and index == Affine())
            for axis, (index, extent) in enumerate(sized)
        )


def tensor_type(shape: Sequence[int], dtype: DType) -> ir.Type:
    if math.prod(max(extent, 1) for extent in shape) >= 1 << 63:
        raise OverflowError(f"shape {list(shape)} is past 64 bits")
    return ir.RankedTensorType.get(list(shape), element_type(stored_dtype(dtype)))


def result_tensor(
    name: str,
    operands: Sequence[ir.Value],
    shape: Sequence[int],
    dtype: DType,
    regions: int = 0,
    **attributes: ir.Attribute,
) -> Tensor:
    """The result of a new op that makes one tensor."""
    shape = tuple(map(int, shape))
    op = create(name, operands, [tensor_type(shape, dtype)], regions, **attributes)
    return Tensor(op.result, shape, dtype)


def empty(shape: Sequence[int], dtype: DType) -> Tensor:
    return result_tensor("tensor.empty", [], shape, dtype)


def stored(constant: Const) -> Const:
    return Const(constant.value, stored_dtype(constant.dtype))


def literal(constant: Const) -> ir.Value:
    attribute = number_attribute(constant.value, constant.dtype)
    return create("arith.constant", [], [attribute.type], value=attribute).result


def read_literal(value: ir.Value) -> Const | None:
    op = producer(value)
    if op is None or op.name != "arith.constant" or isinstance(value.type, ir.ShapedType):
        return None
    return Const(op.attributes["value"].value, dtype_of(value.type))


def filled(shape: Sequence[int], constant: Const) -> Tensor:
    blank = empty(shape, constant.dtype)
    return result_of(fill_op(stored(constant), blank.value), blank) if blank.size else blank


def fill_op(constant: Const, destination: ir.Value) -> ir.Operation:
    """A linalg.fill of a tensor or of a memref."""
    results = [destination.type] if isinstance(destination.type, ir.RankedTensorType) else []
    operands = [literal(constant), destination]
    op = create("linalg.fill", operands, results, 1, operandSegmentSizes=segments(1, 1))
    block = op.regions[0].blocks.append(*[element_type(constant.dtype)] * 2)
    with ir.InsertionPoint(block):
        create("linalg.yield", [block.arguments[0]])
    return op


def fill_value(tensor: Tensor) -> Const | None:
    """The constant that `tensor` is filled with, if that is how it is made."""
    op = tensor.producer
    return read_literal(op.operands[0]) if op is not None and op.name == "linalg.fill" else None


def dense(array: Array) -> Tensor:
    """A small table that belongs to an algorithm. A model's weights are arguments instead."""
    content = ir.DenseElementsAttr.get(np.ascontiguousarray(array))
    return result_tensor("arith.constant", [], array.shape, array.dtype, value=content)


def dense_value(tensor: Tensor) -> Array | None:
    op = tensor.producer
    if op is None or op.name != "arith.constant":
        return None
    return np.broadcast_to(np.array(op.attributes["value"]), tensor.shape)


def result_of(op: ir.Operation, like: Tensor) -> Tensor:
    return replace(like, value=op.result)


def segments(*sizes: int) -> ir.Attribute:
    return ir.DenseI32ArrayAttr.get(list(sizes))


def integers(values: Sequence[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get([int(value) for value in values])


def box_attributes(
    offsets: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> dict[str, ir.Attribute]:
    """The static offsets, sizes and strides that slices, subviews and casts share."""
    listed = {"static_offsets": offsets, "static_sizes": sizes, "static_strides": strides}
    return {name: integers(values) for name, values in listed.items()}


def read_box(op: ir.Operation) -> tuple[Shape, Shape, Shape]:
    offsets, sizes, strides = (
        tuple(op.attributes[f"static_{part}"]) for part in ("offsets", "sizes", "strides")
    )
    return offsets, sizes, strides


@dataclass(frozen=True)
class Pad:
    """`source` inside a border of `fill`. Amounts are not negative."""

    source: Tensor
    low: Shape
    high: Shape
    fill: Const

    @staticmethod
    def of(op: ir.Operation | None) -> Pad | None:
        if op is None or op.name != "tensor.pad" or len(op.operands) != 1:
            return None
        fill = read_literal(operations(body(op))[-1].operands[0])
        low, high = tuple(op.attributes["static_low"]), tuple(op.attributes["static_high"])
        return Pad(Tensor.of(op.operands[0]), low, high, fill) if fill else None

    @property
    def shape(self) -> Shape:
        return tuple(map(sum, zip(self.low, self.source.shape, self.high, strict=True)))

    def build(self) -> Tensor:
        source = self.source
        if not any(self.low + self.high):
            return source
        if not source.size:
            return filled(self.shape, self.fill)
        padded = result_tensor(
            "tensor.pad",
            [source.value],
            self.shape,
            source.dtype,
            regions=1,
            static_low=integers(self.low),
            static_high=integers(self.high),
            operandSegmentSizes=segments(1, 0, 0),
        )
        region = padded.value.owner.regions[0]
        with ir.InsertionPoint(region.blocks.append(*[ir.IndexType.get()] * source.rank)):
            create("tensor.yield", [literal(stored(self.fill))])
        return padded


@dataclass(frozen=True)
class Slice:
    """Every `steps`-th element of `source` from `starts` on. Steps are positive."""

    source: Tensor
    starts: Shape
    shape: Shape
    steps: Shape

    @staticmethod
    def of(op: ir.Operation | None) -> Slice | None:
        if op is None or op.name != "tensor.extract_slice" or len(op.operands) != 1:
            return None
        view = Slice(Tensor.of(op.operands[0]), *read_box(op))
        keeps_rank = view.shape == Tensor.of(op.result).shape
        return view if keeps_rank and all(step > 0 for step in view.steps) else None

    def build(self) -> Tensor:
        source = self.source
        if self.shape == source.shape:
            return source
        if 0 in self.shape:
            return empty(self.shape, source.dtype)
        steps = [step if size > 1 else 1 for step, size in zip(self.steps, self.shape, strict=True)]
        attributes = box_attributes(self.starts, self.shape, steps)
        attributes["operandSegmentSizes"] = segments(1, 0, 0, 0)
        operands = [source.value]
        return result_tensor(
            "tensor.extract_slice", operands, self.shape, source.dtype, 0, **attributes
        )


@dataclass(frozen=True)
class Spread:
    """The elements of `source`, `steps` apart from `starts` on, among zeros."""

    source: Tensor
    starts: Shape
    shape: Shape
    steps: Shape

    @staticmethod
    def of(op: ir.Operation | None) -> Spread | None:
        if op is None or op.name != "tensor.insert_slice" or len(op.operands) != 2:
            return None
        source, zeros = (Tensor.of(operand) for operand in op.operands)
        starts, sizes, steps = read_box(op)
        if sizes != source.shape or fill_value(zeros) != Const(0, zeros.dtype):
            return None
        return Spread(source, starts, zeros.shape, steps)

    def build(self) -> Tensor:
        source, zero = self.source, Const(0, self.source.dtype)
        if not source.size:
            return filled(self.shape, zero)
        if all(step == 1 for step in self.steps):
            high = np.subtract(self.shape, self.starts) - source.shape
            return Pad(source, self.starts, tuple(high.tolist()), zero).build()
        attributes = box_attributes(self.starts, source.shape, self.steps)
        attributes["operandSegmentSizes"] = segments(1, 1, 0, 0, 0)
        operands = [source.value, filled(self.shape, zero).value]
        return result_tensor(
            "tensor.insert_slice", operands, self.shape, source.dtype, 0, **attributes
        )


@dataclass(frozen=True)
class Concat:
    sources: tuple[Tensor, ...]
    axis: int

    @staticmethod
    def of(op: ir.Operation | None) -> Concat | None:
        if op is None or op.name != "tensor.concat":
            return None
        return Concat(tuple(map(Tensor.of, op.operands)), op.attributes["dim"].value)

    @property
    def shape(self) -> Shape:
        first, joined = self.sources[0].shape, sum(s.shape[self.axis] for s in self.sources)
        return (*first[: self.axis], joined, *first[self.axis + 1 :])

    def build(self) -> Tensor:
        parts, dtype = [source for source in self.sources if source.size], self.sources[0].dtype
        if len(parts) <= 1:
            return parts[0] if parts else empty(self.shape, dtype)
        operands = [part.value for part in parts]
        axis = to_attribute(self.axis)
        return result_tensor("tensor.concat", operands, self.shape, dtype, dim=axis)


@dataclass(frozen=True)
class Reshape:
    """The same elements in the same order: a collapse_shape, an expand_shape, or one of each."""

    source: Tensor
    shape: Shape

    @staticmethod
    def of(op: ir.Operation | None) -> Reshape | None:
        if op is None or op.name not in ("tensor.collapse_shape", "tensor.expand_shape"):
            return None
        return Reshape(Tensor.of(op.operands[0]), Tensor.of(op.result).shape)

    def build(self) -> Tensor:
        source, dtype = self.source, self.source.dtype
        if self.shape == source.shape:
            return source
        if not source.size:
            return empty(self.shape, dtype)
        groups = reshape_groups(source.shape, self.shape)
        merged = tuple(math.prod(source.shape[axis] for axis in old) for old, _ in groups)
        if merged != source.shape:
            axes = to_attribute([old for old, _ in groups])
            operands = [source.value]
            source = result_tensor(
                "tensor.collapse_shape", operands, merged, dtype, reassociation=axes
            )
        if merged == self.shape:
            return source
        return result_tensor(
            "tensor.expand_shape",
            [source.value],
            self.shape,
            dtype,
            reassociation=to_attribute([new for _, new in groups]),
            static_output_shape=integers(self.shape),
        )


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    groups: list[tuple[list[int], list[int]]] = []
    i = j = 0
    while i < len(old) and j < len(new):
        first_old, first_new, i, j = i, j, i + 1, j + 1
        while (left := math.prod(old[first_old:i])) != (right := math.prod(new[first_new:j])):
            i, j = (i + 1, j) if left < right else (i, j + 1)
        groups.append((list(range(first_old, i)), list(range(first_new, j))))
    if groups:  # only axes of extent 1 are left
        groups[-1][0].extend(range(i, len(old)))
        groups[-1][1].extend(range(j, len(new)))
    return groups


def reshape(source: Tensor, shape: Sequence[int]) -> Tensor:
    return Reshape(source, tuple(map(int, shape))).build()


def read_movement(op: ir.Operation | None) -> Pad | Slice | Concat | Reshape | None:
    """The view of an op that memory planning can turn into addresses."""
    return Pad.of(op) or Slice.of(op) or Concat.of(op) or Reshape.of(op)
