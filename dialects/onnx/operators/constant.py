"""Operators whose results are known at import, and Dropout."""

import math

import numpy as np

from stepwell.dialects.builtin import BOOL, FLOAT32
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import compute
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.loading.types import to_array
from stepwell.dialects.onnx.operators.random import uniform
from stepwell.dialects.scalar import Const, Index

_NUMBER_ATTRIBUTES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@converts("Constant")
def constant(node: Node) -> Tensor:
    if len(node.proto.attribute) != 1:
        node.invalid("exactly one attribute must give the value")
    name = node.proto.attribute[0].name
    if name == "value":
        return node.table(to_array(node.attribute(name), node.label))
    if name not in _NUMBER_ATTRIBUTES:
        node.unsupported(name, "Store the constant as a dense tensor of numbers")
    return node.table(np.array(node.attribute(name), _NUMBER_ATTRIBUTES[name]))


@converts("ConstantOfShape")
def constant_of_shape(node: Node) -> Tensor:
    shape, given = node.integers("shape", 0) or [], node.attribute("value")
    fill = np.zeros(1, np.float32) if given is None else to_array(given, node.label)
    if fill.size != 1 or min(shape, default=0) < 0:
        node.invalid(f"cannot fill shape {shape} with {fill.size} values")
    return compute(shape, lambda _: Const(fill.item(), fill.dtype))


@converts("Shape")
def shape_of(node: Node) -> Tensor:
    extents = node.input().shape[node.attribute("start") : node.attribute("end")]
    return node.table(np.array(extents, np.int64))


@converts("Size")
def size_of(node: Node) -> Tensor:
    return node.table(np.array(node.input().size, np.int64))


@converts("Range")
def range_of(node: Node) -> Tensor:
    start, limit, step = (node.scalar(position) for position in range(3))
    if step == 0 or not np.isfinite([start, limit, step]).all():
        node.invalid(f"there is no range from {start} to {limit} in steps of {step}")
    dtype = node.input().dtype
    if dtype.kind == "f":
        count = math.ceil((dtype.type(limit) - dtype.type(start)) / dtype.type(step))
    else:
        count = len(range(start, limit, step))
    return compute([max(0, count)], lambda at: cast(Index(at[0]), dtype) * step + start)


@converts("Dropout")
def dropout(node: Node) -> list[Tensor]:
    source = node.input()
    if node.scalar(2, default=False) and (ratio := node.scalar(1, default=0.5)):
        return _drop(node, source, ratio)
    kept = Const(1, BOOL if node.opset >= 10 else source.dtype)
    return [source, compute(source.shape, lambda _: kept)]


def _drop(node: Node, source: Tensor, ratio: float) -> list[Tensor]:
    if not 0 <= ratio < 1:
        node.invalid(f"the ratio must be in [0, 1), not {ratio}")
    draws = compute([source.size], lambda at: uniform(node, at[0], FLOAT32) >= ratio)
    kept = reshape(draws, source.shape)
    return [node.map(lambda x, keep: x * cast(keep, x.dtype) / (1 - ratio), source, kept), kept]
