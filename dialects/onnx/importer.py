"""Turns an ONNX graph into a module of linalg on tensors."""

import math
from collections.abc import Sequence

import onnx
from mlir import ir

import stepwell.dialects.onnx.operators  # noqa: F401  (registers the converters)
from stepwell.dialects.builtin import Shape
from stepwell.dialects.onnx import validation
from stepwell.dialects.onnx.builder import MainBuilder
from stepwell.dialects.onnx.node import CONVERTERS, Node
from stepwell.dialects.onnx.signature import Shapes, bind_inputs
from stepwell.dialects.onnx.types import to_array
from stepwell.dialects.tensor import Tensor
from stepwell.runtime.errors import CompilerError, ModelError, StepwellError, UnsupportedError
from stepwell.runtime.program import Weights

# Far above any real tensor, and far enough below 2**63 that address arithmetic cannot overflow.
_MOST_ELEMENTS = 1 << 40


def import_model(model: onnx.ModelProto, shapes: Shapes) -> tuple[ir.Module, Weights]:
    """The module, in the current context, and the value of each weight that @main takes."""
    graph = model.graph
    validation.require_supported_operators(graph)
    opset = validation.default_opset(model)
    if not graph.output:
        raise ModelError("the graph has no outputs. Export the model again.")
    module = ir.Module.create()
    main = MainBuilder(module, (tensor.name for tensor in graph.initializer))
    scope = _Scope(graph, main)
    for spec in bind_inputs(graph, shapes):
        _require_addressable(spec.shape, f"input {spec.name!r}")
        scope.define(spec.name, main.add_input(spec))
    for position, proto in enumerate(graph.node):
        name = validation.node_name(proto, position)
        operands = [scope.get(used, f"node {name!r}") if used else None for used in proto.input]
        with ir.InsertionPoint(main.function.block), ir.Location.name(name):
            results = _convert(Node(proto, name, opset, operands, main))
        for output, tensor in zip(proto.output, results, strict=False):
            if output:
                scope.define(output, tensor)
    names = dict.fromkeys(value.name for value in graph.output)
    return module, main.finish([(name, scope.get(name, "the graph's output")) for name in names])


class _Scope:
    """The tensor behind each name. An initializer is read when it is first used."""

    def __init__(self, graph: onnx.GraphProto, main: MainBuilder) -> None:
        self._main = main
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._tensors: dict[str, Tensor] = {}
        if graph.sparse_initializer:
            raise UnsupportedError("the model has sparse initializers. Export it with dense ones.")

    def define(self, name: str, tensor: Tensor) -> None:
        if name in self._tensors or name in self._initializers:
            raise ModelError(f"the graph defines {name!r} twice. Give each tensor its own name.")
        self._tensors[name] = tensor

    def get(self, name: str, user: str) -> Tensor:
        if name not in self._tensors:
            if name not in self._initializers:
                raise ModelError(
                    f"{user} needs {name!r}, which no input, initializer or earlier node defines. "
                    "Check that the graph is complete and its nodes are in order."
                )
            array = to_array(self._initializers[name], f"initializer {name!r}")
            self._tensors[name] = self._main.add_initializer(name, array)
        return self._tensors[name]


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
        _require_addressable(tensor.shape, f"the result of {node.label}")
    return results


def _require_addressable(shape: Shape, label: str) -> None:
    if math.prod(max(extent, 1) for extent in shape) > _MOST_ELEMENTS:
        raise UnsupportedError(
            f"{label} has shape {list(shape)}, over the limit of 2**40 elements. "
            "Check the model's shapes."
        )
