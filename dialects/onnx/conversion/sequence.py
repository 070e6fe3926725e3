"""A sequence whose length is known at import. It leaves nothing in the IR but its items."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from stepwell.dialects.builtin import INT8, DType, create
from stepwell.dialects.ir.tensor import Tensor, tensor_type
from stepwell.dialects.onnx.loading.types import schema_type
from stepwell.runtime.errors import UnsupportedError


@dataclass(frozen=True)
class TensorSequence(Tensor):
    """Goes through scopes, functions and unrolled loops as a tensor does. Its value is a dummy."""

    items: tuple[Tensor, ...] = field(compare=False)
    item_dtype: DType = field(compare=False)

    @staticmethod
    def holding(items: Iterable[Tensor], dtype: DType) -> TensorSequence:
        dummy = create("builtin.unrealized_conversion_cast", [], [tensor_type((0,), INT8)])
        return TensorSequence(dummy.result, (0,), INT8, tuple(items), dtype)


@dataclass(frozen=True)
class ItemNames:
    """The names under which a sequence's items go from one program to the next."""

    sequence: str
    dtype: DType
    count: int

    @property
    def names(self) -> list[str]:
        return [f"<item {number} of {self.sequence}>" for number in range(self.count)]


def taken_apart(values: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[ItemNames]]:
    """`values` with each sequence's items in its place, and how to put those together again."""
    tensors: dict[str, Tensor] = {}
    sequences = []
    for name, value in values.items():
        if isinstance(value, TensorSequence):
            sequences.append(ItemNames(name, value.item_dtype, len(value.items)))
            tensors.update(zip(sequences[-1].names, value.items, strict=True))
        else:
            tensors[name] = value
    return tensors, sequences


def flattened(values: Iterable[Tensor]) -> list[Tensor]:
    return [t for v in values for t in (v.items if isinstance(v, TensorSequence) else [v])]


def regrouped(tensors: Iterable[Tensor], like: Iterable[Tensor]) -> list[Tensor]:
    """The inverse of `flattened(like)`, with other tensors."""
    rest = iter(tensors)
    return [
        TensorSequence.holding(itertools.islice(rest, len(each.items)), each.item_dtype)
        if isinstance(each, TensorSequence)
        else next(rest)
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
