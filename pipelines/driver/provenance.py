"""Describes a model's graph, so that a bundle can tell later whether another has the same.

Bundles hold outlines and hashes of folded values, so how those are made must never change.
"""

import contextlib
import hashlib
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import onnx
from mlir import ir

from stepwell.dialects.builtin import operations
from stepwell.dialects.ir import func, sizes
from stepwell.dialects.ir.size_rules import input_shapes
from stepwell.dialects.onnx.conversion.repeats import LONGEST_SHAPE
from stepwell.dialects.onnx.loading.library import domain_of
from stepwell.dialects.onnx.loading.signature import Shapes, Signature
from stepwell.dialects.onnx.loading.types import to_array, to_dtype
from stepwell.runtime.bundles.bundle import Fields, declared_fields
from stepwell.runtime.errors import ModelError, UnsupportedError
from stepwell.runtime.program import fingerprint, type_text

_LONGEST_VALUE = 200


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


def declared_sides(module: ir.Module, model: onnx.ModelProto, shapes: Shapes) -> Fields | None:
    """None for a module with fixed shapes, whose own inputs and outputs say more."""
    if sizes.OPEN not in module.operation.attributes:
        return None
    signature = Signature(model.graph, shapes).as_compiled(
        input_shapes(func.functions(module)[func.MAIN])
    )
    sides = {"inputs": signature.inputs, "outputs": signature.outputs}
    return {side: list(map(declared_fields, specs)) for side, specs in sides.items()}


def folded_values(model: onnx.ModelProto, types: Collection[str]) -> dict[str, Any]:
    """A hash of all that may be compiled into the code, and that the outline does not spell out.

    A Constant or a subgraph's initializer counts if it has one of `types`. Others are weights.
    """
    details = [*_node_details(model.graph.node, types)]
    for each in model.functions:
        details += [each.domain, each.overload, list(each.input), list(each.output)]
        details += [sorted((opset.domain, opset.version) for opset in each.opset_import)]
        details += [(usual.name, _exact_value(usual)) for usual in each.attribute_proto]
        details += _node_details(each.node, types)
    digest = hashlib.sha256(json.dumps(details).encode()).hexdigest() if details else None
    return {"types": sorted(types), "sha256": digest}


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
        return repr(onnx.helper.get_attribute_value(attribute))[:_LONGEST_VALUE]
    tensor = attribute.t
    spelled = _type(tensor.data_type, list(tensor.dims))
    if _is_spelled_out(tensor):
        with contextlib.suppress(ModelError, UnsupportedError):  # the importer's to report
            return f"{spelled} {to_array(tensor, 'a constant').tolist()}"
    return spelled


def _is_spelled_out(tensor: onnx.TensorProto) -> bool:
    is_shape = tensor.data_type == tensor.INT64 and math.prod(tensor.dims) <= LONGEST_SHAPE
    return is_shape or not tensor.dims


def _node_details(nodes: Iterable[onnx.NodeProto], types: Collection[str]) -> Iterator[object]:
    for node in nodes:
        if domain := domain_of(node):
            yield list(node.output), domain, node.overload
        for each in sorted(node.attribute, key=lambda each: each.name):
            if each.type == each.GRAPH and not each.ref_attr_name:
                tensors = sorted(each.g.initializer, key=lambda tensor: tensor.name)
                yield from (_fingerprint(t) for t in tensors if _has_one_of(types, t))
                yield from _node_details(each.g.node, types)
            elif _is_a_detail(node, each, types):
                yield _exact_value(each)


def _is_a_detail(
    node: onnx.NodeProto, attribute: onnx.AttributeProto, types: Collection[str]
) -> bool:
    if attribute.ref_attr_name:
        return True
    if attribute.type != attribute.TENSOR:
        return len(_value(attribute)) >= _LONGEST_VALUE
    is_weight = node.op_type == "Constant" and not _has_one_of(types, attribute.t)
    return not (is_weight or _is_spelled_out(attribute.t))


def _exact_value(attribute: onnx.AttributeProto) -> str:
    if attribute.type == attribute.TENSOR and not attribute.ref_attr_name:
        return _fingerprint(attribute.t)
    return attribute.SerializeToString(deterministic=True).hex()


def _fingerprint(tensor: onnx.TensorProto) -> str:
    try:
        return fingerprint(to_array(tensor, "a constant"))
    except (ModelError, UnsupportedError):  # the importer has reported it, or has not read it
        return ""


def _has_one_of(types: Collection[str], tensor: onnx.TensorProto) -> bool:
    try:
        return type_text(to_dtype(tensor.data_type, "a constant"), tensor.dims) in types
    except (ModelError, UnsupportedError):
        return False


def _type(element: int, extents: list[int | str]) -> str:
    known = element in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(element).lower() if known else str(element)
    return f"{name}[{', '.join(map(str, extents))}]"
