"""What a converter sees of an ONNX node, and the registry of converters."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
import onnx

from stepwell.dialects.builtin import INT32, Shape
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.onnx.conversion.builder import MainBuilder
from stepwell.dialects.onnx.conversion.cuts import value_of
from stepwell.dialects.onnx.conversion.scope import Scope
from stepwell.dialects.onnx.loading.limits import LARGEST_TABLE, LONGEST_LIST
from stepwell.dialects.scalar import Const, Expr, select
from stepwell.runtime.errors import ModelError, UnsupportedError, UsageError
from stepwell.runtime.memory import Array

Converter: TypeAlias = Callable[["Node"], Tensor | Sequence[Tensor]]

CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register the decorated function for operators, named "Op" or "some.domain.Op"."""
    if not op_types or not all(isinstance(name, str) for name in op_types):
        raise UsageError('converts needs the name of an operator, as in @converts("my.domain.Op").')

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    name: str
    opset: int
    operands: Sequence[Tensor | None]
    main: MainBuilder
    scope: Scope

    @property
    def op_type(self) -> str:
        return str(self.proto.op_type)

    @property
    def label(self) -> str:
        return f"node {self.name!r} ({self.op_type})"

    def invalid(self, problem: str) -> NoReturn:
        raise ModelError(
            f"{self.label}: {problem}. Check the model, and any shapes given for its inputs."
        )

    def unsupported(self, feature: str, cure: str) -> NoReturn:
        raise UnsupportedError(f"{self.label}: {feature} is not supported. {cure}.")

    # Operands

    @property
    def inputs(self) -> list[Tensor]:
        """Every operand that is present."""
        return [operand for operand in self.operands if operand is not None]

    def optional(self, position: int) -> Tensor | None:
        return self.operands[position] if position < len(self.operands) else None

    def input(self, position: int = 0, least_rank: int = 0) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            self.invalid(f"input {position} is missing")
        if tensor.rank < least_rank:
            self.invalid(
                f"input {position} has shape {list(tensor.shape)}, "
                f"but needs at least {least_rank} dimensions"
            )
        return tensor

    def constant(self, position: int) -> Array | None:
        """The value of an operand that decides a shape; None where the operand is absent."""
        tensor = self.optional(position)
        if tensor is None:
            return None
        self.require_short_list(tensor.size)
        return value_of(self.main.folder, tensor, self.label)

    def require_short_list(self, length: int) -> None:
        if length > LONGEST_LIST:
            self.unsupported(
                f"a list of {length:,} sizes or parts", f"Keep it to the limit of {LONGEST_LIST:,}"
            )

    def scalar(self, position: int, default: Any = None) -> Any:
        """Like `constant`, for an operand of one element."""
        array = self.constant(position)
        if array is not None and array.size != 1:
            self.invalid(f"input {position} must have one element, not shape {list(array.shape)}")
        return default if array is None else array.item()

    def wants_output(self, position: int) -> bool:
        return position < len(self.proto.output) and bool(self.proto.output[position])

    # Attributes

    def attribute(self, name: str, default: Any = None) -> Any:
        """A float attribute is a float32, and so is its default, which shows in float64 results."""
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        return float(np.float32(default)) if isinstance(default, float) else default

    def choice(self, name: str, options: Sequence[str]) -> str:
        """A string attribute, whose default is the first option."""
        value = self.attribute(name, options[0])
        if value not in options:
            self.invalid(f"{name} is {value!r}, but must be one of {', '.join(options)}")
        return str(value)

    def integers(self, name: str, position: int) -> list[int] | None:
        """A list that old opsets hold in an attribute, and new ones in an operand."""
        array = self.constant(position)
        listed: list[int] | None = self.attribute(name) if array is None else array.ravel().tolist()
        return listed

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            self.invalid(f"axis {axis} is out of range for {rank} dimensions")
        return axis % rank

    def axes(self, listed: Sequence[int], rank: int) -> list[int]:
        axes = [self.axis(axis, rank) for axis in listed]
        if len(set(axes)) != len(axes):
            self.invalid(f"axes {list(listed)} name an axis twice")
        return axes

    # Building

    def table(self, array: Array) -> Tensor:
        """A constant that this node derives from shapes and attributes."""
        return self.main.add_table(self.name, array)

    def require_small_table(self, entries: int) -> None:
        """Call this before working out a table whose size the model decides."""
        if entries > LARGEST_TABLE:
            self.unsupported(
                f"a table of {entries:,} entries, over the limit of 2**27,", "Check its sizes"
            )

    def broadcast_shape(self, *shapes: Shape) -> Shape:
        aligned = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
        extents = [set(column) - {1} or {1} for column in aligned]
        if any(len(each) > 1 or min(each) < 0 for each in extents):
            self.invalid(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
        return tuple(each.pop() for each in reversed(extents))

    def require_broadcasts(self, tensor: Tensor, shape: Shape) -> None:
        if self.broadcast_shape(tensor.shape, shape) != shape:
            self.invalid(f"shape {list(tensor.shape)} does not broadcast to {list(shape)}")

    def element(self, tensor: Tensor, at: Sequence[Affine] = ()) -> Expr:
        """The element that broadcasting puts at a point. A constant scalar becomes a literal."""
        if tensor.size == 1:
            array = self.main.folder.fold(tensor)
            return tensor[[0] * tensor.rank] if array is None else Const(array.item(), tensor.dtype)
        aligned = zip(at[len(at) - tensor.rank :], tensor.shape, strict=True)
        return tensor[[0 if extent == 1 else index for index, extent in aligned]]

    def map(self, function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
        """Apply `function` to the elements of `tensors`, broadcast against each other."""
        shape = self.broadcast_shape(*(tensor.shape for tensor in tensors))
        return compute(shape, lambda at: function(*(self.element(t, at) for t in tensors)))

    def check(self, tensor: Tensor, holds: Callable[[Expr], Expr], fault: str) -> None:
        """Demand that `holds` is true of each element: now for a constant, else in every run."""

        def term(_: Point, at: Point) -> Expr:
            return select(holds(tensor[at]), Const(0, INT32), self.main.next_status)

        if not tensor.size:
            return
        status = reduce("max", (), tensor.shape, term)
        known = self.main.folder.fold(status)
        if known is None:
            self.main.add_check(status, f"{self.label}: {fault}. Check the values of the inputs.")
        elif known:
            self.invalid(fault)
