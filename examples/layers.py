"""Builds an ONNX graph layer by layer, with weights that are trained or seeded."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OPSET, _IR_VERSION = 17, 8


class Network:
    """Parameters are named as in PyTorch, so `trained` can be a checkpoint as it is stored."""

    def __init__(
        self, shape: Sequence[int], trained: Mapping[str, np.ndarray] | None = None, seed: int = 0
    ) -> None:
        self.input = "image"
        self._shape, self._trained = shape, trained
        self._random = np.random.default_rng(seed)
        self._channels = {self.input: shape[1]}
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def channels(self, tensor: str) -> int:
        return self._channels[tensor]

    def op(self, operator: str, *inputs: str, channels: int = 0, **attributes: Any) -> str:
        name = f"{operator.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        self._channels[name] = channels or self._channels[inputs[0]]
        return name

    def constant(self, values: Any, name: str = "") -> str:
        name = name or f"constant_{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def parameter(self, name: str, shape: Sequence[int], spread: float, mean: float = 0) -> str:
        if self._trained is not None:
            return self.constant(self._trained[name], name)
        return self.constant(mean + spread * self._random.uniform(-1, 1, shape), name)

    def conv(
        self, x: str, name: str, features: int, size: int, stride: int = 1, groups: int = 1
    ) -> str:
        rank = len(self._shape) - 2
        shape = [features, self.channels(x) // groups, *[size] * rank]
        filters = self.parameter(f"{name}.weight", shape, math.sqrt(6 / math.prod(shape[1:])))
        geometry = {"strides": [stride] * rank, "pads": [size // 2] * 2 * rank, "group": groups}
        return self.op("Conv", x, filters, channels=features, **geometry)

    def norm(self, x: str, name: str) -> str:
        """Seeded scales are below 1, so that residual sums do not grow without bound."""
        means = {"weight": 0.75, "bias": 0, "running_mean": 0, "running_var": 1}
        shape = [self.channels(x)]
        parameters = [self.parameter(f"{name}.{part}", shape, 0.1, m) for part, m in means.items()]
        return self.op("BatchNormalization", x, *parameters)

    def concat(self, *parts: str) -> str:
        return self.op("Concat", *parts, channels=sum(map(self.channels, parts)), axis=1)

    def classifier(self, x: str, classes: int) -> str:
        width = self.channels(x)
        weight = self.parameter("fc.weight", [classes, width], width**-0.5)
        bias = self.parameter("fc.bias", [classes], 0.1)
        pooled = self.op("Flatten", self.op("GlobalAveragePool", x))
        return self.op("Gemm", pooled, weight, bias, transB=1)

    def finish(self, result: str, name: str = "output") -> onnx.ModelProto:
        self._nodes.append(helper.make_node("Identity", [result], [name]))
        inputs = [helper.make_tensor_value_info(self.input, onnx.TensorProto.FLOAT, self._shape)]
        outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "network", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return onnx.shape_inference.infer_shapes(model)
