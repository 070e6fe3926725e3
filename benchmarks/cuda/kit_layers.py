"""Small models for the kernels that the kit's networks lack: integer products, and chains."""

import numpy as np
import onnx

from support.models import Case, graph


def _with_any_codes(case: Case) -> Case:
    """Over each type's whole range. ONNX Runtime may saturate there, so it is not the reference."""
    generator = np.random.default_rng(0)

    def integers(like: np.ndarray) -> np.ndarray:
        limits = np.iinfo(like.dtype)
        return generator.integers(limits.min, limits.max, like.shape, like.dtype, endpoint=True)

    case.feeds = {name: integers(array) for name, array in case.feeds.items()}
    for each in case.model.graph.initializer:
        case.weights[each.name] = integers(case.weights[each.name])
        each.CopyFrom(onnx.numpy_helper.from_array(case.weights[each.name], each.name))
    onnx.helper.set_model_props(case.model, {"oracle": "reference"})
    return case


def int8_convolution() -> Case:
    inputs = "uint8[2,64,14,15] x, int8[72,64,3,3] w_filters, uint8 w_zero"
    return _with_any_codes(
        graph(inputs, "y = ConvInteger <pads = [1,1,1,1]> (x, w_filters, w_zero)")
    )


def int8_products() -> Case:
    """Many rows go to tensor cores, and one row to dp4a."""
    inputs = "uint8[100,400] many, uint8[1,400] one, int8[400,136] w_matrix, uint8 w_zero"
    nodes = "y = MatMulInteger (many, w_matrix, w_zero)  z = MatMulInteger (one, w_matrix, w_zero)"
    return _with_any_codes(graph(inputs, nodes, "y, z"))


def attention() -> Case:
    """With 77 rows, the last block overlaps its neighbour and the last tile is ragged."""
    inputs = "float[2,3,77,64] x, float[2,3,64,77] keys, float[2,3,77,64] values, float[64] w_gain"
    nodes = """normal = LayerNormalization (x, w_gain)
        products = MatMul (normal, keys)
        scale = Constant <value_float = 0.125> ()
        scores = Mul (products, scale)
        shares = Softmax (scores)
        attended = MatMul (shares, values)
        y = Softmax (x)"""
    return graph(inputs, nodes, "attended, normal, y")


LAYERS = {
    "int8-convolution": int8_convolution,
    "int8-products": int8_products,
    "attention": attention,
}
