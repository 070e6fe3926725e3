"""Describes a model's graph, so that a bundle can tell later whether another has the same."""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from mlir import ir

from stepwell.dialects.builtin import operations
from stepwell.dialects.onnx.types import to_array
from stepwell.runtime.errors import ModelError, UnsupportedError
from stepwell.runtime.origin import Origin, identifier

_MOST_VALUES = 16  # of a Constant's integers, which are likely to be a shape


def name_for(source: object) -> str:
    """That of its file, if it has one."""
    return identifier(Path(source).stem) if isinstance(source, str | os.PathLike) else Origin.name


def imported_digest(module: ir.Module) -> str:
    """Without locations or the target. No pass reads a weight, so the code follows from this."""
    texts = (
        op.get_asm(use_local_scope=True, assume_verified=True) for op in operations(module.body)
    )
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def outline(model: onnx.ModelProto) -> tuple[str, ...]:
    """A line for each part of the graph. Weights have types and shapes, but no values."""
    opsets = sorted(f"opset {each.domain!r} {each.version}" for each in model.opset_import)
    functions = (
        line
        for each in model.functions
        for line in (f"function {each.name!r}", *itertools.chain(*map(_node_lines, each.node)))
    )
    return (*opsets, *_graph_lines(model.graph), *functions)


def first_difference(old: tuple[str, ...], new: tuple[str, ...]) -> str | None:
    for was, now in itertools.zip_longest(old, new, fillvalue="nothing more"):
        if was != now:
            return f"where the bundle has {was}, the model has {now}"
    return None


def _graph_lines(graph: onnx.GraphProto) -> Iterator[str]:
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for value in (each for each in graph.input if each.name not in weights):
        declared = value.type.tensor_type
        extents = [d.dim_value if d.HasField("dim_value") else "?" for d in declared.shape.dim]
        yield f"input {value.name!r} {_type(declared.elem_type, extents)}"
    for node in graph.node:
        yield from _node_lines(node)
    for name, tensor in sorted(weights.items()):
        yield f"weight {name!r} {_type(tensor.data_type, list(tensor.dims))}"
    yield f"outputs {[value.name for value in graph.output]}"


def _node_lines(node: onnx.NodeProto) -> Iterator[str]:
    attributes = sorted(node.attribute, key=lambda each: each.name)
    spelled = "".join(f" {each.name!r}={_value(each)}" for each in attributes)
    yield f"node {node.op_type!r} {list(node.input)} -> {list(node.output)}{spelled}"
    for each in attributes:
        if each.type == each.GRAPH:
            yield from _graph_lines(each.g)


def _value(attribute: onnx.AttributeProto) -> str:
    if attribute.ref_attr_name or attribute.type in (attribute.UNDEFINED, attribute.GRAPH):
        return "..."
    if attribute.type != attribute.TENSOR:
        return repr(onnx.helper.get_attribute_value(attribute))[:200]
    tensor = attribute.t
    spelled = _type(tensor.data_type, list(tensor.dims))
    is_shape = tensor.data_type == tensor.INT64 and math.prod(tensor.dims) <= _MOST_VALUES
    if is_shape or not tensor.dims:
        with contextlib.suppress(ModelError, UnsupportedError):  # the importer's to report
            return f"{spelled} {to_array(tensor, 'a constant').tolist()}"
    return spelled


def _type(element: int, extents: list[int | str]) -> str:
    known = element in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(element).lower() if known else str(element)
    return f"{name}[{', '.join(map(str, extents))}]"
