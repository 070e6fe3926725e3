"""Graphs of quantised layers, whose right answers are known to the last bit."""

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from support.models import Case, attributes, graph_text, tensor


class Layers:
    """Builds one graph with many outputs."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.feeds, self.weights, self.expected, self.lines = {}, {}, {}, []

    def integers(self, shape, dtype):
        """Two thirds are the type's extremes, whose products overflow 16 bits in pairs."""
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        anywhere = self.random.integers(low, high + 1, shape)
        return np.asarray(
            np.choose(self.random.integers(0, 3, shape), [low, high, anywhere]), dtype
        )

    def add(self, array, is_input=False):
        name = f"t{len(self.feeds) + len(self.weights)}"
        (self.feeds if is_input else self.weights)[name] = np.asarray(array)
        return name

    def node(self, op, *operands, **options):
        name = f"y{len(self.lines)}"
        self.lines.append(f"{name} = {op} {attributes(**options)} ({', '.join(operands)})")
        return name

    def case(self, outputs=None):
        inputs = ", ".join(tensor(name, a.shape, a.dtype.name) for name, a in self.feeds.items())
        text = graph_text(inputs, "\n".join(self.lines), ", ".join(outputs or self.expected))
        model = onnx.parser.parse_model(text)
        for name, array in self.weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return Case(model, self.feeds, self.weights)


def convolved(image, filters, group=1, stride=1, pad=0):
    """In the operands' own type."""
    rank = image.ndim - 2
    image = np.pad(image, [(0, 0)] * 2 + [(pad, pad)] * rank)
    windows = sliding_window_view(image, filters.shape[2:], range(2, 2 + rank))
    windows = windows[:, :, *[slice(None, None, stride)] * rank]
    summed = [1, *range(2 + rank, 2 + 2 * rank)], range(1, 2 + rank)
    pairs = zip(np.split(windows, group, 1), np.split(filters, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(x, w, summed) for x, w in pairs], -1), -1, 1)


def single_layers():
    """The case, and its outputs as int64 arithmetic gives them."""
    layers = Layers()

    def add(op, shapes, types, reference, zeros="constant", varying=False, **options):
        x, w = map(layers.integers, shapes, types.split())
        features = w.shape[0 if op == "ConvInteger" else -1]
        a, b = layers.integers((), x.dtype), layers.integers([features], w.dtype)
        b = np.zeros_like(b) if zeros == "symmetric" else b
        operands = layers.add(x, True), layers.add(w, varying), layers.add(a, zeros == "dynamic")
        name = layers.node(op, *operands, layers.add(b), **options)
        offsets = b.reshape(-1, *[1] * (w.ndim - 1)) if op == "ConvInteger" else b
        exact = reference(x.astype(np.int64) - a, w.astype(np.int64) - offsets)
        layers.expected[name] = exact.astype(np.int32)

    def conv(image, filters, types, zeros="constant", group=1, stride=1, pad=1):
        rank = len(image) - 2
        options = {"group": group, "strides": [stride] * rank, "pads": [pad] * 2 * rank}

        def reference(x, w):
            return convolved(x, w, group, stride, pad)

        add("ConvInteger", (image, filters), types, reference, zeros, **options)

    conv((1, 3, 13, 12), (21, 3, 5, 5), "uint8 int8", "symmetric", stride=2)
    conv((2, 10, 9), (34, 5, 3), "int8 uint8", "dynamic", group=2)
    conv((1, 12, 6, 7), (12, 1, 3, 3), "uint8 int8", "dynamic", group=12)
    conv((1, 8, 3, 4, 5), (6, 8, 2, 1, 3), "int8 int8", pad=0)
    add("MatMulInteger", ((13, 301), (301, 49)), "uint8 int8", np.matmul, "symmetric")
    add("MatMulInteger", ((2, 7, 18), (2, 18, 16)), "uint8 uint8", np.matmul, "dynamic", True)
    add("MatMulInteger", ((5, 40), (40, 1)), "int8 int8", np.matmul)
    return layers.case(), layers.expected


def quantized_network():
    """In QDQ form. Its scales are powers of two, so float arithmetic is exact as well."""
    layers = Layers()

    def parameters(scale, zero):
        return layers.add(np.float32(scale)), layers.add(zero)

    def rounded(value, scale, zero):
        both = parameters(scale, zero)
        return layers.node("DequantizeLinear", layers.node("QuantizeLinear", value, *both), *both)

    def weights(*shape):
        scales = 2.0 ** layers.random.integers(-10, -7, shape[0])
        both = parameters(scales, np.zeros(shape[0], np.int8))
        integers = layers.add(layers.integers(shape, "int8"))
        return layers.node("DequantizeLinear", integers, *both, axis=0)

    def conv(image, *shape):
        bias = layers.add(np.float32(layers.random.integers(-9, 9, shape[0]) / 4))
        return layers.node("Conv", image, weights(*shape), bias, pads=[shape[-1] // 2] * 4)

    def pooled(image):
        return layers.node("MaxPool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    integers = layers.add(layers.integers((1, 3, 12, 12), "uint8"), True)
    image = layers.node("DequantizeLinear", integers, *parameters(1 / 64, np.uint8(114)))
    first = rounded(layers.node("Relu", conv(image, 16, 3, 3, 3)), 1 / 32, np.uint8(0))
    skip = rounded(pooled(first), 1 / 32, np.uint8(0))
    branch = rounded(conv(skip, 16, 16, 3, 3), 1 / 8, np.int8(-7))
    block = rounded(layers.node("Add", branch, skip), 1 / 8, np.uint8(99))
    joined = rounded(layers.node("Concat", block, skip, axis=1), 1 / 4, np.uint8(60))
    scores = layers.node("Gemm", layers.node("Flatten", joined), weights(10, 1152), transB=1)
    mirrored = pooled(layers.node("DequantizeLinear", integers, *parameters(-0.5, np.uint8(3))))
    return layers.case([scores, mirrored])
