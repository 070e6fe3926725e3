"""Recognises a node of shape arithmetic that repeats an earlier one.

Exports work out the same sizes again in every layer, with most of the model's nodes.
"""

import math
from collections.abc import Hashable, Sequence

import onnx

from stepwell.dialects.builtin import BOOL, INT64
from stepwell.dialects.ir.tensor import Tensor

_ARITHMETIC = {
    *("Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "ConstantOfShape"),
    *("Add", "Sub", "Mul", "Div", "Equal", "Where", "Cast"),
}
LONGEST_SHAPE = 16  # a Constant of so many integers is part of the graph, and no weight to refit


def repeat_key(proto: onnx.NodeProto, operands: Sequence[Tensor | None]) -> Hashable | None:
    """Nodes with equal keys have equal results. None for a node that is no shape arithmetic."""
    tensors = [each for each in operands if type(each) is Tensor]
    if proto.domain or proto.overload or len(proto.output) != 1 or len(tensors) != len(operands):
        return None
    if proto.op_type == "Shape":
        sources = [(each.shape, each.dtype) for each in tensors]
    elif _is_on_integers(proto, tensors):
        sources = [(each.value, each.dtype) for each in tensors]
    else:
        return None
    return proto.op_type, *sources, *(each.SerializeToString() for each in proto.attribute)


def _is_on_integers(proto: onnx.NodeProto, operands: Sequence[Tensor]) -> bool:
    if proto.op_type != "Constant":
        return proto.op_type in _ARITHMETIC and all(t.dtype in (INT64, BOOL) for t in operands)
    return all(map(_is_a_shape, proto.attribute))


def _is_a_shape(value: onnx.AttributeProto) -> bool:
    if value.type == value.TENSOR:
        return bool(value.t.data_type == value.t.INT64 and math.prod(value.t.dims) <= LONGEST_SHAPE)
    return value.type in (value.INT, value.INTS) and len(value.ints) <= LONGEST_SHAPE
