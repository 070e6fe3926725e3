"""A graph's inputs, with every dimension bound."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx

from stepwell.dialects.builtin import Shape
from stepwell.dialects.onnx.types import to_dtype
from stepwell.runtime.errors import UnsupportedError, UsageError
from stepwell.runtime.memory import Array
from stepwell.runtime.program import TensorSpec

Shapes: TypeAlias = Mapping[str, Sequence[int]]


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller supplies. One that has an initializer is a constant."""
    constants = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in constants]


def bind_inputs(graph: onnx.GraphProto, shapes: Shapes) -> list[TensorSpec]:
    """Apply `shapes`. A named dimension bound on one input is bound on the others too."""
    inputs = {value.name: value for value in fed_inputs(graph)}
    if not isinstance(shapes, Mapping):
        raise UsageError("shapes must be a dict from input names to shapes.")
    if unknown := [name for name in shapes if name not in inputs]:
        raise UsageError(
            f"a shape was given for {', '.join(map(repr, unknown))}, but the model's inputs are: "
            f"{', '.join(map(repr, inputs)) or 'none'}."
        )
    given = {name: _checked_shape(inputs[name], shape) for name, shape in shapes.items()}
    symbols = {
        dimension.dim_param: extent
        for name, shape in given.items()
        for dimension, extent in zip(inputs[name].type.tensor_type.shape.dim, shape, strict=False)
        if dimension.dim_param
    }
    specs = []
    for name, value in inputs.items():
        if not value.type.HasField("tensor_type"):
            raise UnsupportedError(f"input {name!r} is not a tensor. Stepwell takes tensors only.")
        dtype = to_dtype(value.type.tensor_type.elem_type, f"input {name!r}")
        specs.append(
            TensorSpec(name, dtype, given[name] if name in given else _bound(value, symbols))
        )
    return specs


def shapes_from_arrays(graph: onnx.GraphProto, arrays: Mapping[str, Array]) -> dict[str, Shape]:
    """The shapes of those inputs: declared extents stay, and open ones are the array's."""
    shapes = {}
    for value in fed_inputs(graph):
        array, declared = arrays.get(value.name), value.type.tensor_type
        if array is not None and declared.HasField("shape"):
            pairs = zip(
                declared.shape.dim, itertools.chain(array.shape, itertools.repeat(1)), strict=False
            )
            shapes[value.name] = tuple(d.dim_value if _is_fixed(d) else n for d, n in pairs)
        elif array is not None:
            shapes[value.name] = array.shape
    return shapes


def _is_fixed(dimension: onnx.TensorShapeProto.Dimension) -> bool:
    return bool(dimension.HasField("dim_value") and dimension.dim_value >= 0)


def _checked_shape(value: onnx.ValueInfoProto, shape: Sequence[int]) -> Shape:
    try:
        extents = tuple(operator.index(extent) for extent in shape)
    except TypeError:
        extents = (-1,)
    if any(extent < 0 for extent in extents):
        raise UsageError(
            f"the shape of {value.name!r} must be whole numbers from 0 up, such as "
            f"(1, 3, 224, 224), not {shape!r}."
        )
    declared = value.type.tensor_type
    if declared.HasField("shape") and len(declared.shape.dim) != len(extents):
        raise UsageError(
            f"input {value.name!r} has {len(declared.shape.dim)} dimensions, but the shape given "
            f"for it, {list(extents)}, has {len(extents)}."
        )
    return extents


def _bound(value: onnx.ValueInfoProto, symbols: Mapping[str, int]) -> Shape:
    declared = value.type.tensor_type
    extents = [
        dimension.dim_value
        if _is_fixed(dimension)
        else symbols.get(dimension.dim_param, dimension.dim_param or "?")
        for dimension in declared.shape.dim
    ]
    known = tuple(extent for extent in extents if isinstance(extent, int))
    if declared.HasField("shape") and len(known) == len(extents):
        return known
    example = tuple(e if isinstance(e, int) else 1 for e in extents) or (1, 3, 224, 224)
    described = f"the open shape [{', '.join(map(str, extents))}]" if extents else "no shape"
    raise UsageError(
        f"input {value.name!r} has {described}. Bind it, for example with "
        f"shapes={{{value.name!r}: {example}}} or "
        f"--shape {value.name}={'x'.join(map(str, example))}."
    )
