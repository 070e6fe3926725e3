"""Operators that follow the order along an axis: TopK, CumSum and CumProd."""

from stepwell.dialects.algorithms.prefix import running_total
from stepwell.dialects.algorithms.sorting import LONGEST_ROW, sorted_positions
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import compute, transpose
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.movement import Span, take


@converts("TopK")
def top_k(node: Node) -> list[Tensor]:
    source, count = node.input(0, least_rank=1), node.scalar(1, node.attribute("k"))
    axis = node.axis(node.attribute("axis", -1), source.rank)
    if not 0 <= count <= source.shape[axis]:
        node.invalid(f"k is {count}, but axis {axis} has {source.shape[axis]} elements")
    if source.shape[axis] > LONGEST_ROW:
        node.unsupported(f"an axis of more than {LONGEST_ROW} elements", "Sort it in parts")
    swap = list(range(source.rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    found = sorted_positions(transpose(source, swap), count, bool(node.attribute("largest", 1)))
    positions = transpose(found, swap)
    values = compute(positions.shape, lambda at: source[*at[:axis], positions[at], *at[axis + 1 :]])
    return [values, positions]


@converts("CumSum", "CumProd")
def cumulative(node: Node) -> Tensor:
    source = node.input(0, least_rank=1)
    axis = node.axis(node.scalar(1), source.rank)
    length = source.shape[axis]
    order = {axis: Span(length - 1, length, -1)} if node.attribute("reverse") else {}
    kind, exclusive = "add" if node.op_type == "CumSum" else "mul", node.attribute("exclusive")
    return take(running_total(kind, take(source, order), axis, bool(exclusive)), order)
