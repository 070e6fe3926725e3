"""What one node gives, and how far from that another engine's rounding could take it.

Each value has *shadows*: copies that were computed with noise wherever an engine may round. A node
that moves a shadow by much of the tolerance is ill-conditioned, and is kept out of the graph.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from support.referee import plain_session

# By element size: some ten times an engine's rounding, and a third of the tolerance.
_NOISE = {2: 1e-3, 4: 6e-7, 8: 1e-11}
_MOST_DRIFT = {2: 3e-3, 4: 3e-5, 8: 3e-10}
_TENSOR_CORE_NOISE, _MOST_TENSOR_CORE_DRIFT = 1e-3, 4e-3
SHADOWS = 4  # the last has the noise of tf32 and fp16
_REFUSALS = (ort_errors.NotImplemented, ort_errors.Fail, ort_errors.InvalidArgument)
_REFUSALS += (ort_errors.RuntimeException, ort_errors.InvalidGraph)


class UnfitError(Exception):
    """The step does not suit the graph as it stands, and is taken back."""


def require(condition):
    if not condition:
        raise UnfitError


@dataclass(eq=False)
class Value:
    name: str
    array: np.ndarray
    shadows: list | None = None
    """None where every engine must give the same bits."""

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype

    @property
    def is_exact(self):
        return self.shadows is None

    @property
    def largest(self):
        return _largest(self.array)

    @property
    def type(self):
        element = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        return onnx.helper.make_tensor_type_proto(element, self.shape)

    @property
    def info(self):
        return onnx.helper.make_value_info(self.name, self.type)

    @property
    def is_well_conditioned(self):
        shadows = (self.shadows or [])[:-1]
        return all(self._drifts_within(s, _MOST_DRIFT[self.dtype.itemsize]) for s in shadows)

    @property
    def bears_tensor_cores(self):
        if self.dtype.kind != "f":
            return True
        in_range = self.largest == 0 or 1e-2 < self.largest < 1e3
        return in_range and (
            self.is_exact or self._drifts_within(self.shadows[-1], _MOST_TENSOR_CORE_DRIFT)
        )

    def _drifts_within(self, shadow, share):
        return _largest(shadow - self.array) <= share * self.largest


def model_of(nodes, inputs, outputs, opset, weights=()):
    graph = onnx.helper.make_graph(nodes, "generated", inputs, outputs, weights)
    imports = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)


def node_referee(node, operands, opset, may_fall_back):
    """ONNX Runtime, or onnx.reference for the types that it has no kernel for."""
    distinct = {each.name: each.info for each in operands}
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output]
    model = model_of([node], distinct.values(), outputs, opset)
    try:
        engine = plain_session(model)
    except _REFUSALS as error:
        require(may_fall_back and isinstance(error, ort_errors.NotImplemented))
        engine = ReferenceEvaluator(model)

    def run(*arrays):
        try:
            return engine.run(None, {v.name: a for v, a in zip(operands, arrays, strict=True)})
        except _REFUSALS as error:
            raise UnfitError from error

    return run


def shadows_of(referee, operands, rounds, random, floor):
    """For each result. `floor` gives the absolute error that a result may have besides."""
    runs = []
    for number in range(SHADOWS):
        least = _TENSOR_CORE_NOISE * (number == SHADOWS - 1)
        arrays = [v.array if v.is_exact else v.shadows[number] for v in operands]
        if not rounds:
            runs.append([np.asarray(each) for each in referee(*arrays)])
            continue
        results = referee(*(_shaken(each, random, least) for each in arrays))
        runs.append([_shaken(np.asarray(each), random, least, floor) for each in results])
    return [list(each) for each in zip(*runs, strict=True)]


def _shaken(array, random, least, floor=None):
    if array.dtype.kind != "f":
        return array
    reach = np.abs(array, dtype=np.float64) * max(least, _NOISE[array.itemsize])
    if floor and array.itemsize == 4:
        reach = reach + floor(_largest(array))
    noise = random.uniform(-0.5, 0.5, array.shape)
    return np.asarray(array + reach * (noise + np.copysign(0.5, noise)), array.dtype)


def _largest(array):
    return float(np.abs(array.astype(np.float64)).max(initial=0))
