"""Stepwell as an ONNX backend: the interface of `onnx.backend.base`, as a class and a module."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from stepwell.dialects.onnx.conversion.validation import default_opset, require_supported_operators
from stepwell.dialects.onnx.loading.editing import declared_like
from stepwell.dialects.onnx.loading.signature import fed_inputs
from stepwell.pipelines.backends.registry import backend_for
from stepwell.pipelines.entry import compile
from stepwell.runtime.errors import InputError, StepwellError, UsageError
from stepwell.runtime.model import Model


class BackendRep(base.BackendRep):
    def __init__(self, model: Model, graph: onnx.GraphProto) -> None:
        self.model = model
        self._inputs = [value.name for value in fed_inputs(graph)]
        self._outputs = [value.name for value in graph.output]
        self._results = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in graph order, or one array. Outputs go by place or name."""
        outputs = self.model.run(_by_name(self._inputs, inputs))
        return self._results(*(outputs[name] for name in self._outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether "CPU", "CUDA" or "CUDA:1" can be used on this machine."""
        try:
            options = _options_for(device)
            backend_for(**options)
        except StepwellError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Judged by the opset and the operators alone: `prepare` may still refuse a type."""
        try:
            default_opset(model)
            require_supported_operators(model)
        except StepwellError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Keywords go to `stepwell.compile`, but for the tolerances that ONNX's runner passes."""
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(compile(model, **_options_for(device) | options), model.graph)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """In the newest opset, or in `opset_version`. The outputs' types need not be told."""
        feeds, make = _by_name([name for name in node.input if name], inputs), onnx.helper
        arrays = {name: np.asarray(feed) for name, feed in feeds.items()}
        described = [declared_like(name, array) for name, array in arrays.items()]
        outputs = [make.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = make.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        graph = make.make_graph([node], node.op_type, described, outputs)
        return cls.run_model(
            make.make_model(graph, opset_imports=[opset]), arrays, device, **kwargs
        )


def _options_for(device: str) -> dict[str, Any]:
    kind, _, number = device.partition(":")
    if kind not in ("CPU", "CUDA") or not (number or "0").isdecimal():
        raise UsageError(f"there is no device {device!r}. Choose CPU, CUDA or CUDA:1.")
    return {"target": kind.lower(), "device": int(number or 0)}


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise InputError(f"{len(listed)} arrays were given for the inputs {list(names)}.")
    return dict(zip(names, listed, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
