"""Small edits of ONNX models, for the tools that make one model from another."""

import copy
from collections.abc import Collection, Iterable

import onnx

from stepwell.runtime.memory import Array


def with_outputs(source: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy in which those tensors are outputs too."""
    model, listed = copy.deepcopy(source), {value.name for value in source.graph.output}
    added = (name for name in dict.fromkeys(names) if name and name not in listed)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
    return model


def without_initializers(source: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """A copy in which those defaults are ordinary inputs."""
    if not names:
        return source
    model = copy.deepcopy(source)
    for tensor in [each for each in model.graph.initializer if each.name in names]:
        model.graph.initializer.remove(tensor)
    return model


def declared_like(name: str, array: Array) -> onnx.ValueInfoProto:
    """An input or an output with the array's type and shape."""
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype.newbyteorder("="))
    return onnx.helper.make_tensor_value_info(name, element, array.shape)
