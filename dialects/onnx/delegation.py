"""Lets a converter build on another operator's."""

from dataclasses import replace

from stepwell.dialects.onnx.node import CONVERTERS, Node
from stepwell.dialects.tensor import Tensor


def convert_as(node: Node, op_type: str, *operands: Tensor | None) -> Tensor:
    """The first result of `op_type` on other operands, with the node's name and attributes."""
    made = CONVERTERS[op_type](replace(node, operands=operands))
    return made if isinstance(made, Tensor) else made[0]
