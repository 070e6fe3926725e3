"""Write a CNN with seeded weights as an ONNX file. The demo and the benchmarks use these."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from layers import Network

IMAGE = (1, 3, 224, 224)


def resnet18(trained: Mapping[str, np.ndarray] | None = None) -> onnx.ModelProto:
    return _resnet(Network(IMAGE, trained), [2, 2, 2, 2], [(3, 1), (3, 1)])


def resnet50(trained: Mapping[str, np.ndarray] | None = None) -> onnx.ModelProto:
    return _resnet(Network(IMAGE, trained), [3, 4, 6, 3], [(1, 1), (3, 1), (1, 4)])


def _resnet(
    net: Network, depths: Sequence[int], block: Sequence[tuple[int, int]]
) -> onnx.ModelProto:
    """`block` gives the kernel size of each layer, and its features as a multiple of the width."""
    x = net.op("Relu", net.norm(net.conv(net.input, "conv1", 64, 7, stride=2), "bn1"))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        layers = [(size, (64 << stage) * multiple) for size, multiple in block]
        for number in range(depth):
            stride = 2 if stage and not number else 1
            x = _residual(net, x, f"layer{stage + 1}.{number}", layers, stride)
    return net.finish(net.classifier(x, 1000))


def _residual(
    net: Network, x: str, name: str, layers: Sequence[tuple[int, int]], stride: int
) -> str:
    y, strided = x, [size for size, _ in layers].index(3) + 1
    for n, (size, features) in enumerate(layers, 1):
        y = net.op("Relu", y) if n > 1 else y
        y = net.conv(y, f"{name}.conv{n}", features, size, stride if n == strided else 1)
        y = net.norm(y, f"{name}.bn{n}")
    if net.channels(x) != net.channels(y):
        x = net.conv(x, f"{name}.downsample.0", net.channels(y), 1, stride)
        x = net.norm(x, f"{name}.downsample.1")
    return net.op("Relu", net.op("Add", y, x))


def mobilenet_v2() -> onnx.ModelProto:
    net = Network(IMAGE)
    bounds = net.constant(0), net.constant(6)

    def layer(x: str, features: int, size: int, stride: int = 1, groups: int = 1) -> str:
        return net.norm(net.conv(x, f"{x}.conv", features, size, stride, groups), f"{x}.bn")

    def relu6(x: str) -> str:
        return net.op("Clip", x, *bounds)

    x = relu6(layer(net.input, 32, 3, stride=2))
    x = layer(relu6(layer(x, 32, 3, groups=32)), 16, 1)
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for features, depth, stride in stages:
        for number in range(depth):
            wide = 6 * net.channels(x)
            y = relu6(layer(relu6(layer(x, wide, 1)), wide, 3, 1 if number else stride, wide))
            x = net.op("Add", layer(y, features, 1), x) if number else layer(y, features, 1)
    return net.finish(net.classifier(relu6(layer(x, 1280, 1)), 1000))


def unet() -> onnx.ModelProto:
    """Each of its three steps up is of another kind: transposed convolution, linear, nearest."""
    net = Network((1, 3, 256, 256))
    x, skips = net.input, []
    for features in 16, 32, 64:
        skips.append(_block(net, _block(net, x, features), features))
        x = net.op("MaxPool", skips[-1], kernel_shape=[2, 2], strides=[2, 2])
    x = _block(net, _block(net, x, 128), 128)
    filters, doubled = net.parameter("up.weight", [128, 64, 2, 2], 0.2), net.constant([1, 1, 2, 2])
    for mode, skip in zip(["transposed", "linear", "nearest"], reversed(skips), strict=True):
        if mode == "transposed":
            x = net.op("ConvTranspose", x, filters, channels=64, strides=[2, 2])
        else:
            x = net.op("Resize", x, "", doubled, mode=mode)
        x = _block(net, _block(net, net.concat(x, skip), net.channels(skip)), net.channels(skip))
    return net.finish(net.op("Sigmoid", net.conv(x, "head", 2, 1)))


def conv3d() -> onnx.ModelProto:
    net = Network((1, 3, 16, 64, 64))
    x = net.input
    for features, pool, depth in (16, "MaxPool", 1), (32, "MaxPool", 2), (64, "AveragePool", 2):
        window = [depth, 2, 2]
        x = net.op(pool, _block(net, x, features), kernel_shape=window, strides=window)
    return net.finish(net.classifier(_block(net, x, 64), 10))


def _block(net: Network, x: str, features: int) -> str:
    return net.op("Relu", net.norm(net.conv(x, f"{x}.conv", features, 3), f"{x}.bn"))


NETWORKS: dict[str, Callable[[], onnx.ModelProto]] = {
    build.__name__: build for build in (resnet18, resnet50, mobilenet_v2, unet, conv3d)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    options.path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(NETWORKS[options.network](), options.path)


if __name__ == "__main__":
    main()
