"""A sequence whose length is known at import. It leaves nothing in the IR but its items."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from stepwell.dialects.builtin import INT8, DType, create
from stepwell.dialects.onnx.types import schema_type
from stepwell.dialects.tensor import Tensor, tensor_type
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
            f"{name!r} is a sequence, which cannot be an output, nor outlive a node whose shape "
            "depends on data. Take its tensors out with SequenceAt or ConcatFromSequence."
        )
