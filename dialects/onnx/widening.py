"""Lets converters compute in ordinary types only: narrow operands are widened, results narrowed."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from stepwell.dialects.builtin import FLOAT16, DType
from stepwell.dialects.formats import is_narrow, working_dtype
from stepwell.dialects.linalg import Generic, compute
from stepwell.dialects.onnx.node import Converter, Node
from stepwell.dialects.onnx.validation import formal_at, schema_of
from stepwell.dialects.scalar import cast
from stepwell.dialects.tensor import Tensor

# These move elements as they are stored, or see to their operands' types themselves.
_AS_STORED = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Shape", "Size"),
    *("Concat", "Split", "Slice", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
    *("Gather", "GatherElements", "GatherND", "Where", "If", "Loop", "Scan"),
    *("SequenceConstruct", "SequenceInsert", "SplitToSequence", "SequenceMap"),
    *("OptionalGetElement", "CastLike", "QuantizeLinear", "QLinearMatMul"),
}


def as_type(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    # Fusion keeps a float16 result in memory. Repeating its rounding here leaves it unused.
    rounding = Generic.of(tensor.producer) if tensor.dtype == FLOAT16 else None
    if rounding and not rounding.window:
        return Generic(tensor.shape, cast(rounding.body, dtype)).build()
    return compute(tensor.shape, lambda at: cast(tensor[at], dtype))


def widened(tensor: Tensor) -> Tensor:
    return as_type(tensor, working_dtype(tensor.dtype))


def in_working_types(converter: Converter, node: Node) -> Sequence[Tensor]:
    """What `converter` makes of the node, with each result rounded once to its own type."""
    narrow = [tensor.dtype for tensor in node.inputs if is_narrow(tensor.dtype)]
    if not narrow or (not node.proto.domain and node.op_type in _AS_STORED):
        return _results(converter, node)
    schema = schema_of(node)
    bound = _bound_types(node, schema) if schema else {}
    if schema and any(_is_chosen_otherwise(each, bound) for each in schema.outputs):
        return _results(converter, node)
    made = _results(
        converter, replace(node, operands=[each and widened(each) for each in node.operands])
    )
    results = []
    for position, tensor in enumerate(made):
        if schema:
            dtype = bound.get(formal_at(schema.outputs, position).type_str, tensor.dtype)
        else:
            dtype = next((d for d in narrow if working_dtype(d) == tensor.dtype), tensor.dtype)
        results.append(as_type(tensor, dtype))
    return results


def _results(converter: Converter, node: Node) -> Sequence[Tensor]:
    made = converter(node)
    results = made if isinstance(made, Sequence) else [made]
    if not all(isinstance(each, Tensor) for each in results):
        raise TypeError("a converter must return a Tensor, or a list of them")
    return results


def _bound_types(node: Node, schema: onnx.defs.OpSchema) -> dict[str, DType]:
    """The type that each of the schema's type variables stands for."""
    operands = enumerate(node.operands)
    return {formal_at(schema.inputs, n).type_str: each.dtype for n, each in operands if each}


def _is_chosen_otherwise(
    output: onnx.defs.OpSchema.FormalParameter, bound: dict[str, DType]
) -> bool:
    """Whether the converter chooses the result's type, as Cast does, and so needs the true ones."""
    return output.type_str not in bound and "tensor(float16)" in output.types
