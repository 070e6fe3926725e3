"""Which tensor each name of a graph stands for."""

import onnx

from stepwell.dialects.onnx.builder import MainBuilder
from stepwell.dialects.onnx.types import to_array
from stepwell.dialects.tensor import Tensor
from stepwell.runtime.errors import ModelError, UnsupportedError


class Scope:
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
