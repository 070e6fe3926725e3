"""Einsum, Det and the products of quantised tensors."""

import ml_dtypes
import numpy as np

from support.nodes import Nodes


def test_einsum():
    nodes = Nodes()
    for equation, *shapes in [
        ("bqhd, bkhd -> bhqk", (2, 5, 3, 4), (2, 6, 3, 4)),
        ("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
        ("ab,cd,bc,e->da", (2, 3), (4, 5), (3, 4), (6,)),
        ("iji,j->", (3, 2, 3), (2,)),
        ("bA,c", (2, 3), (4,)),
        ("i...,i...->...i", (2, 3), (1, 3)),
        ("ij,jk", (2, 1), (3, 4)),
        (",i->i", (), (3,)),
        ("ij,jk", (2, 0), (0, 7)),
    ]:
        operands = [nodes.normal(*shape) for shape in shapes]
        nodes.add("Einsum", *operands, equation=equation, expect=[np.einsum(equation, *operands)])
    integers = nodes.integers(0, 256, 9, 9, dtype=np.uint8)
    nodes.add("Einsum", integers, integers, equation="ij,kj", expect=[integers @ integers.T])
    nodes.check()


def test_det():
    nodes, matrices = Nodes(), Nodes().normal(5, 7, 7)
    matrices[0], matrices[1, :, 2], matrices[2, 0, 0] = np.eye(7)[::-1], 0, 0
    spread = np.diag([1e30, 1e30, 1e-30, 1e-30]).astype(np.float32)
    for x in matrices, spread, nodes.normal(2, 1, 1), nodes.normal(2, 0, 0), nodes.normal(0, 2, 2):
        nodes.add("Det", x, expect=[np.linalg.det(x)])
    nodes.check()


def test_quantised_products_against_onnx_runtime():
    nodes = Nodes()

    def integers(*shape):
        return nodes.integers(0, 256, *shape, dtype=np.uint8)

    def scales(*shape):
        return np.asarray(2.0 ** nodes.integers(-6, -3, *shape), np.float32)

    window = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
    nodes.add(
        "ConvInteger", integers(2, 4, 7, 6), integers(6, 2, 3, 2), integers(), integers(), **window
    )
    nodes.add("MatMulInteger", integers(2, 3, 4000), integers(4000, 5), None, integers(5))
    image, result = [integers(2, 4, 7, 6), scales(), integers()], [np.float32(0.5), np.uint8(127)]
    bias = nodes.integers(-999, 999, 6, dtype=np.int32)
    nodes.add(
        "QLinearConv", *image, integers(6, 2, 3, 2), scales(6), integers(), *result, bias, **window
    )
    nodes.add("QLinearMatMul", *image, integers(6, 5), scales(5), integers(5), *result)
    nodes.check()


def test_quantised_products_by_row_and_in_float8():
    nodes, one = Nodes(), np.float32(1)
    left, right = nodes.integers(-128, 128, 2, 3, 3, dtype=np.int8), np.int8([[1, -2]] * 3)
    for zero in np.int8([1, -2, 3]), nodes.integers(-9, 9, 2, 3, 1, dtype=np.int8):
        centred = left.astype(np.int32) - zero.reshape(-1, 3, 1)
        nodes.add("MatMulInteger", left, right, zero, expect=[centred @ right])
    small = np.array([[1.5, 2], [400, 448]], ml_dtypes.float8_e4m3fn)
    told = [one, np.zeros((), small.dtype)]
    product = np.minimum(small.astype(np.float32) @ right[:2, :1], 448).astype(small.dtype)
    integers = [right[:2, :1].copy(), one, np.int8(0)]
    nodes.add("QLinearMatMul", small, *told, *integers, *told, expect=[product])
    nodes.check([3], gpu=False)
