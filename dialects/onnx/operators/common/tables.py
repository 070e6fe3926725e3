"""Tables that follow from sizes: written once as IR, and constants wherever the sizes are fixed."""

from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.onnx.conversion.folding import Folder
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.runtime.memory import Array


def fixed_entries(table: Tensor) -> Array | None:
    """None where they depend on an open extent or on an operand."""
    return Folder(is_limited=False).fold(table)


def baked(node: Node, table: Tensor) -> Tensor:
    """As a constant, if it is one. Otherwise each run computes it."""
    entries = fixed_entries(table)
    return table if entries is None else node.table(entries)
