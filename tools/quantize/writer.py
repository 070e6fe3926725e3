"""Writes a plan as QuantizeLinear and DequantizeLinear nodes around the float ones."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from stepwell.runtime.errors import ModelError
from stepwell.runtime.memory import Array
from stepwell.tools.quantize.bias_correction import is_correctable, mean_shift
from stepwell.tools.quantize.float_graph import (
    FloatGraph,
    Names,
    feature_axis,
    feature_groups,
    optional_input,
)
from stepwell.tools.quantize.grids import Grid, round_weights, weight_scales
from stepwell.tools.quantize.plan import QuantizedOp


class Writer:
    """Makes one model."""

    def __init__(
        self, graph: FloatGraph, grids: Mapping[str, Grid], means: Mapping[str, Array]
    ) -> None:
        self.graph, self.names = graph, Names(graph.names)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self._grids, self._means = grids, means
        self._rounded: dict[str, str] = {}
        self._parameters: dict[Grid, list[str]] = {}
        self._weights: dict[tuple[str, int, bytes], tuple[str, Array]] = {}

    def whole_model(self, ops: Sequence[QuantizedOp]) -> onnx.ModelProto:
        """A quantised result keeps its name, which is then its DequantizeLinear's output."""
        self._rounded = {name: name for op in ops for name in op.results}
        planned = {id(op.node): op for op in ops}
        absorbed = {id(op.activation) for op in ops}
        for node in self.graph.nodes:
            if op := planned.get(id(node)):
                self.add_op(op, op.results or node.output)
            elif id(node) not in absorbed:
                self.nodes.append(node)
        return self.graph.model(self.nodes, self.constants)

    def add_op(self, op: QuantizedOp, outputs: Sequence[str]) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(op.node)
        node.input[: len(op.operands)] = [self._operand(name) for name in op.operands]
        if op.is_layer:
            self._quantise_weights(node, op.operands[0])
        unrounded = [self.names.fresh(f"{name}_float") for name in op.results]
        node.output[:] = unrounded or outputs
        self.nodes.append(node)
        for name, source, output in zip(op.results, unrounded, outputs, strict=False):
            self._round(name, source, output)

    def _operand(self, name: str) -> str:
        """Float nodes go on reading the tensor as it was."""
        if name not in self._rounded:
            self._rounded[name] = self.names.fresh(f"{name}_dequantized")
            self._round(name, name, self._rounded[name])
        return self._rounded[name]

    def _round(self, name: str, source: str, output: str) -> None:
        grid, integers = self._grids[name], self.names.fresh(f"{name}_quantized")
        if grid not in self._parameters:
            scale, zero = np.array(grid.scale, np.float32), np.array(grid.zero_point, np.uint8)
            self._parameters[grid] = self._scale_and_zero(name, scale, zero)
        self._add("QuantizeLinear", name, [source, *self._parameters[grid]], integers)
        self._add("DequantizeLinear", name, [integers, *self._parameters[grid]], output)

    def _quantise_weights(self, layer: onnx.NodeProto, operand: str) -> None:
        name, axis, groups = layer.input[1], feature_axis(layer), feature_groups(layer)
        weights, input_scale = self.graph.constants[name], self._grids[operand].scale
        bias = self.graph.bias(layer, weights.shape[axis] * groups)
        if not np.isfinite(weights).all() or (bias is not None and not np.isfinite(bias).all()):
            raise ModelError(
                f"layer {layer.name!r} has NaN or infinity among its weights. Keep it in float."
            )
        scales = weight_scales(weights, axis, bias, input_scale)
        if (key := (name, axis, scales.tobytes())) not in self._weights:
            rounded = round_weights(weights, scales, axis)
            self._weights[key] = self._stored(name, rounded, scales, axis), rounded
        layer.input[1], rounded = self._weights[key]
        if bias is None:
            return
        if is_correctable(layer) and operand in self._means:
            bias = bias - mean_shift(layer, weights, rounded, scales, self._means[operand])
        if bias.any() or optional_input(layer, 2):
            bias_scales = np.tile(scales, groups) * np.float32(input_scale)
            integers = np.rint(bias / bias_scales.astype(np.float64)).astype(np.int32)
            layer.input[2:] = [self._stored(f"{layer.name}_bias", integers, bias_scales, 0)]

    def _stored(self, name: str, values: Array, scales: Array, axis: int) -> str:
        integers = self._constant(f"{name}_quantized", values)
        parameters = self._scale_and_zero(name, scales, np.zeros(len(scales), values.dtype))
        output = self.names.fresh(f"{name}_dequantized")
        self._add("DequantizeLinear", name, [integers, *parameters], output, axis)
        return output

    def _scale_and_zero(self, name: str, scale: Array, zero: Array) -> list[str]:
        return [self._constant(f"{name}_scale", scale), self._constant(f"{name}_zero_point", zero)]

    def _constant(self, wish: str, value: Array) -> str:
        self.constants[name := self.names.fresh(wish)] = value
        return name

    def _add(
        self, operator: str, tensor: str, inputs: list[str], output: str, axis: int | None = None
    ) -> None:
        name = self.names.fresh(f"{tensor}_{operator}")
        self.nodes.append(helper.make_node(operator, inputs, [output], name, axis=axis))
