"""Converts a graph's nodes, one after another."""

import math
from collections.abc import Sequence

import onnx
from mlir import ir

from stepwell.dialects.builtin import Shape
from stepwell.dialects.onnx import validation
from stepwell.dialects.onnx.builder import MainBuilder
from stepwell.dialects.onnx.node import CONVERTERS, Node
from stepwell.dialects.onnx.scope import Scope
from stepwell.dialects.tensor import Tensor
from stepwell.runtime.errors import CompilerError, StepwellError, UnsupportedError

# Far above any real tensor, and far enough below 2**63 that address arithmetic cannot overflow.
_MOST_ELEMENTS = 1 << 40


def convert_node(
    proto: onnx.NodeProto, name: str, opset: int, scope: Scope, main: MainBuilder
) -> None:
    """Append the node's ops to @main, and define its outputs in `scope`."""
    operands = [scope.get(used, f"node {name!r}") if used else None for used in proto.input]
    with ir.InsertionPoint(main.function.block), ir.Location.name(name):
        results = _convert(Node(proto, name, opset, operands, main))
    for output, tensor in zip(proto.output, results, strict=False):
        if output:
            scope.define(output, tensor)


def _convert(node: Node) -> Sequence[Tensor]:
    validation.check_node(node)
    try:
        converted = CONVERTERS[node.op_type](node)
    except StepwellError:
        raise
    except Exception as error:
        raise CompilerError(f"importing {node.label} failed: {error!r}") from error
    results = [converted] if isinstance(converted, Tensor) else converted
    for position in range(len(results), len(node.proto.output)):
        if node.wants_output(position):
            node.unsupported(f"output {position}", "Export the model for inference")
    for tensor in results:
        require_addressable(tensor.shape, f"the result of {node.label}")
    return results


def require_addressable(shape: Shape, label: str) -> None:
    if math.prod(max(extent, 1) for extent in shape) > _MOST_ELEMENTS:
        raise UnsupportedError(
            f"{label} has shape {list(shape)}, over the limit of 2**40 elements. "
            "Check the model's shapes."
        )
