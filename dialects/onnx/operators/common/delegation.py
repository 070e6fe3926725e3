"""Lets a converter build on another operator's."""

from dataclasses import replace

from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.onnx.conversion.node import CONVERTERS, Node


def convert_as(node: Node, op_type: str, *operands: Tensor | None) -> Tensor:
    """The first result of `op_type` on other operands, with the node's name and attributes."""
    made = CONVERTERS[op_type](replace(node, operands=operands))
    return made if isinstance(made, Tensor) else made[0]
