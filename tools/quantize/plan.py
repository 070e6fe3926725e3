"""Which nodes work on integers, and so which tensors are quantised."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx

from stepwell.dialects.onnx.loading.library import operator_name
from stepwell.tools.quantize.float_graph import FloatGraph, attribute, optional_input

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = ("MatMul", "Gemm")
_MERGES = ("Add", "Concat", "AveragePool", "GlobalAveragePool")
_MOVES = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


@dataclass(frozen=True)
class QuantizedOp:
    """A node that reads quantised tensors."""

    node: onnx.NodeProto
    operands: tuple[str, ...]
    results: tuple[str, ...]
    """Those that are quantised. A matrix product that only float nodes read has none."""
    activation: onnx.NodeProto | None = None
    """The Relu or Clip whose result is the op's, and whose work saturation does."""
    ceiling: float = math.inf

    @property
    def is_layer(self) -> bool:
        return self.node.op_type in _CONVOLUTIONS + _PRODUCTS

    @property
    def keeps_scale(self) -> bool:
        return not self.is_layer and self.node.op_type not in _MERGES


def find_layers(graph: FloatGraph) -> list[onnx.NodeProto]:
    """The convolutions and matrix products of a computed tensor with float32 weights."""

    def is_layer(node: onnx.NodeProto) -> bool:
        weights = graph.constants.get(optional_input(node, 1))
        if weights is None or weights.dtype != np.float32 or not weights.size:
            return False
        is_product = operator_name(node) in _PRODUCTS and weights.ndim == 2
        is_contraction = is_product or operator_name(node) in _CONVOLUTIONS
        return is_contraction and node.input[0] not in graph.constants

    return list(filter(is_layer, graph.nodes))


def plan_ops(graph: FloatGraph, kept: Collection[str] = ()) -> list[QuantizedOp]:
    """In graph order. Keeping a layer in float never adds a tensor to those that are quantised."""
    layers = {id(node): node for node in find_layers(graph) if node.name not in kept}
    entering = {node.input[0] for node in layers.values()}
    readers, made, ops = graph.sole_readers(), set[str](), []
    for node in graph.nodes:
        if id(node) in layers:
            op = _with_activation(graph, node, node.input[:1], readers)
        elif _moves_data(node) and node.input[0] in made:
            op = QuantizedOp(node, (node.input[0],), tuple(node.output))
        elif _merges(node, made, entering):
            op = _with_activation(graph, node, node.input[:], readers)
        else:
            continue
        ops.append(op)
        made.update(op.results)
    return _without_needless_rounding(ops, readers)


def quantised_tensors(ops: Collection[QuantizedOp]) -> list[str]:
    return list(dict.fromkeys(name for s in ops for name in (*s.operands, *s.results)))


def _moves_data(node: onnx.NodeProto) -> bool:
    """Whether every value of its results is a value of its first input."""
    if operator_name(node) == "Resize":
        is_cropping = attribute(node, "coordinate_transformation_mode") == b"tf_crop_and_resize"
        return attribute(node, "mode", b"nearest") == b"nearest" and not is_cropping
    gives_indices = node.op_type == "MaxPool" and len(node.output) > 1
    return operator_name(node) in _MOVES and not gives_indices


def _merges(node: onnx.NodeProto, made: set[str], entering: set[str]) -> bool:
    are_quantised = all(name in made or name in entering for name in node.input)
    return operator_name(node) in _MERGES and are_quantised and not made.isdisjoint(node.input)


def _with_activation(
    graph: FloatGraph, node: onnx.NodeProto, operands: list[str], readers: dict[str, onnx.NodeProto]
) -> QuantizedOp:
    follower = readers.get(node.output[0])
    if follower and (ceiling := _ceiling(graph, follower)) > 0:
        return QuantizedOp(node, tuple(operands), (follower.output[0],), follower, ceiling)
    return QuantizedOp(node, tuple(operands), (node.output[0],))


def _ceiling(graph: FloatGraph, node: onnx.NodeProto) -> float:
    """The upper bound of a node that clamps from zero up. For any other node, zero."""
    if operator_name(node) != "Clip":
        return math.inf if operator_name(node) == "Relu" else 0
    low, high = (graph.constants.get(optional_input(node, place)) for place in (1, 2))
    if low is None or low.any():
        return 0
    if high is None:
        return 0 if optional_input(node, 2) else math.inf
    return float(high.min())


def _without_needless_rounding(
    ops: list[QuantizedOp], readers: dict[str, onnx.NodeProto]
) -> list[QuantizedOp]:
    """A result is rounded only on its way to a layer, or for ONNX Runtime's sake."""
    wanted, kept = set[str](), []
    for op in reversed(ops):
        if _would_run_in_float(op.node, readers) or not wanted.isdisjoint(op.results):
            kept.append(op)
        elif op.is_layer:
            kept.append(QuantizedOp(op.node, op.operands, ()))
        else:
            continue
        wanted.update(op.operands)
    return kept[::-1]


def _would_run_in_float(node: onnx.NodeProto, readers: dict[str, onnx.NodeProto]) -> bool:
    """In ONNX Runtime, unless a QuantizeLinear follows. It makes MatMul and Add a float Gemm."""
    follower = readers.get(node.output[0])
    is_added_to = follower is not None and follower.op_type == "Add"
    return node.op_type in _CONVOLUTIONS or (node.op_type == "MatMul" and is_added_to)
