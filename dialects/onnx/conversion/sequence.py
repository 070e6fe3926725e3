"""A sequence, as import sees it. The IR has only the tensors that hold its items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from stepwell.dialects.builtin import INT8, DType, Shape, create
from stepwell.dialects.extents import Extent
from stepwell.dialects.ir.tensor import Slice, Tensor, reshape, tensor_type
from stepwell.dialects.onnx.loading.types import schema_type
from stepwell.runtime.errors import UnsupportedError


@dataclass(frozen=True)
class Stack:
    """Items of one shape, as the rows of one tensor. Their number may be open."""

    rows: Tensor

    @staticmethod
    def of(part: Part) -> Stack:
        return part if isinstance(part, Stack) else Stack(reshape(part, (1, *part.shape)))

    def between(self, start: Extent, end: Extent) -> Stack:
        rank, shape = self.rows.rank, (end - start, *item_shape(self))
        return Stack(Slice(self.rows, (start, *[0] * (rank - 1)), shape, (1,) * rank).build())

    def item(self, position: Extent) -> Tensor:
        return reshape(self.between(position, position + 1).rows, item_shape(self))


Part: TypeAlias = Tensor | Stack


def count_of(part: Part) -> Extent:
    return part.rows.shape[0] if isinstance(part, Stack) else 1


def item_shape(part: Part) -> Shape:
    return part.rows.shape[1:] if isinstance(part, Stack) else part.shape


@dataclass(frozen=True)
class TensorSequence(Tensor):
    """Goes through scopes, functions and loops as a tensor does. Its value is a dummy."""

    parts: tuple[Part, ...] = field(compare=False)
    item_dtype: DType = field(compare=False)
    whole: Stack | None = field(default=None, compare=False)
    """The same items, where one tensor is known to hold them all."""
    follows: Tensor | None = field(default=None, compare=False)
    """In a loop's body, `parts` are only the last. Others come first, for which this stands."""

    @staticmethod
    def holding(parts: Iterable[Part], dtype: DType) -> TensorSequence:
        dummy = create("builtin.unrealized_conversion_cast", [], [tensor_type((0,), INT8)])
        kept = tuple(part for part in parts if count_of(part) != 0)
        return TensorSequence(dummy.result, (0,), INT8, kept, dtype)

    @property
    def tensors(self) -> list[Tensor]:
        return [part.rows if isinstance(part, Stack) else part for part in self.parts]

    @property
    def form(self) -> SequenceForm:
        return SequenceForm(self.item_dtype, tuple(isinstance(each, Stack) for each in self.parts))


@dataclass(frozen=True)
class SequenceForm:
    """What it takes to put a sequence together again from its tensors."""

    dtype: DType
    are_stacks: tuple[bool, ...]

    def filled_from(self, tensors: Iterator[Tensor]) -> TensorSequence:
        pairs = zip(self.are_stacks, tensors, strict=False)
        parts = [Stack(tensor) if is_stack else tensor for is_stack, tensor in pairs]
        return TensorSequence.holding(parts, self.dtype)


@dataclass(frozen=True)
class ItemNames:
    """The names under which a sequence's tensors go from one program to the next."""

    sequence: str
    form: SequenceForm

    @property
    def names(self) -> list[str]:
        return [f"<item {n} of {self.sequence}>" for n in range(len(self.form.are_stacks))]


def taken_apart(values: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[ItemNames]]:
    """`values` with each sequence's tensors in its place, and how to put those together again."""
    tensors: dict[str, Tensor] = {}
    sequences = []
    for name, value in values.items():
        if isinstance(value, TensorSequence):
            sequences.append(ItemNames(name, value.form))
            tensors.update(zip(sequences[-1].names, value.tensors, strict=True))
        else:
            tensors[name] = value
    return tensors, sequences


def flattened(values: Iterable[Tensor]) -> list[Tensor]:
    return [t for v in values for t in (v.tensors if isinstance(v, TensorSequence) else [v])]


def regrouped(tensors: Iterable[Tensor], like: Iterable[Tensor]) -> list[Tensor]:
    """The inverse of `flattened(like)`, with other tensors."""
    rest = iter(tensors)
    return [
        each.form.filled_from(rest) if isinstance(each, TensorSequence) else next(rest)
        for each in like
    ]


def spelled_type(value: Tensor) -> str:
    """How operator schemas spell the type of a tensor or a sequence."""
    if isinstance(value, TensorSequence):
        return f"seq({schema_type(value.item_dtype)})"
    return schema_type(value.dtype)


def has_sequence(values: Iterable[Tensor]) -> bool:
    return any(isinstance(value, TensorSequence) for value in values)


def require_tensor(value: Tensor, name: str) -> None:
    """For a value that is to leave a program."""
    if isinstance(value, TensorSequence):
        raise UnsupportedError(
            f"{name!r} is a sequence, which cannot be an output. "
            "Take its tensors out with SequenceAt or ConcatFromSequence."
        )
