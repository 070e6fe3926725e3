"""A finished graph, with the reference's value for each of its tensors."""

import functools
import hashlib
from dataclasses import dataclass, replace

import onnx

from fuzzing.graphs.references import model_of


@dataclass(frozen=True)
class Graph:
    opset: int
    nodes: list
    inputs: list
    weights: list
    computed: list
    outputs: list
    bears_tensor_cores: bool
    """Whether rounding to tf32 or float16 leaves its outputs within their tolerance."""
    is_finite: bool
    flavours: list

    @functools.cached_property
    def model(self):
        weights = [onnx.numpy_helper.from_array(v.stored, v.name) for v in self.used(self.weights)]
        inputs, outputs = (
            [v.info for v in each] for each in (self.used(self.inputs), self.outputs)
        )
        return model_of(self.nodes, inputs, outputs, self.opset, weights)

    @property
    def feeds(self):
        return {each.name: each.stored for each in self.used(self.inputs)}

    @property
    def digest(self):
        """Of its nodes and shapes. Graphs that differ only in their data are one."""
        graph = self.model.graph
        parts = [each.SerializeToString() for each in (*graph.node, *graph.input, *graph.output)]
        parts += [w.raw_data if w.name[0] == "c" else b"%a" % w.dims for w in graph.initializer]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:20]

    def without(self, node):
        """The node's results become inputs, and what only it read becomes an output."""
        nodes = [each for each in self.nodes if each is not node]
        lost = [each for each in self.computed if each.name in node.output]
        computed = [each for each in self.computed if each not in lost]
        orphans = set(names_read([node])) - set(names_read(nodes))
        outputs = [each for each in self.outputs if each not in lost]
        outputs += [each for each in computed if each.name in orphans and each not in outputs]
        inputs = self.inputs + lost
        return replace(self, nodes=nodes, inputs=inputs, computed=computed, outputs=outputs)

    def used(self, values):
        read = {*names_read(self.nodes), *(each.name for each in self.outputs)}
        return [each for each in values if each.name in read]


def names_read(nodes):
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from names_read(attribute.g.node)
