"""Remembers the results of shape arithmetic, which is most of the nodes of an export.

Layers repeat it, and each new shape repeats most of it, so few of those nodes are converted twice.
"""

from collections.abc import Callable, Hashable

import onnx

from stepwell.dialects.builtin import Shape
from stepwell.runtime.memory import Array

# Each has one output, which follows from its attributes and operands alone.
_OPERATORS = {
    *("Gather", "Slice", "Concat", "Unsqueeze", "Squeeze", "Reshape", "Transpose", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Equal", "Where", "ConstantOfShape"),
}
_LARGEST = 32  # elements
_MOST_REMEMBERED = 1 << 15


class ShapeArithmetic:
    def __init__(self) -> None:
        self._results: dict[Hashable, Array] = {}

    @staticmethod
    def key(
        node: onnx.NodeProto,
        position: int,
        value_of: Callable[[str], Array | None],
        shape_of: Callable[[str], Shape],
    ) -> Hashable | None:
        """All that the node's result depends on. None for a node that is not shape arithmetic."""
        if node.domain or len(node.output) != 1:
            return None
        operands: list[Hashable]
        if (operator := node.op_type) == "Constant":
            return position
        if operator in ("Shape", "Size"):
            operands = [shape_of(name) for name in node.input if name]
        elif operator in _OPERATORS:
            operands = []
            for array in map(value_of, node.input):
                if array is None or array.size > _LARGEST:
                    return None
                operands.append((array.dtype, array.shape, array.tobytes()))
        else:
            return None
        return operator, *(each.SerializeToString() for each in node.attribute), *operands

    def recall(self, key: Hashable) -> Array | None:
        return self._results.get(key)

    def remember(self, key: Hashable, result: Array) -> None:
        if len(self._results) >= _MOST_REMEMBERED:
            self._results.clear()
        self._results[key] = result

    @staticmethod
    def is_worth_folding(node: onnx.NodeProto, size: int) -> bool:
        return size <= _LARGEST or node.op_type == "Constant"
