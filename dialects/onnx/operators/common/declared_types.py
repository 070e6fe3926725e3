"""Reads an attribute that names an element type."""

from stepwell.dialects.builtin import DType
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.dialects.onnx.loading.types import to_dtype


def declared_dtype(node: Node, default: DType, attribute: str = "dtype") -> DType:
    code = node.attribute(attribute)
    return to_dtype(code, f"{attribute} of {node.label}") if code else default
