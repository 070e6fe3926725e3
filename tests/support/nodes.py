"""Many nodes in one graph, so that one compilation checks them all."""

import numpy as np
import onnx

import stepwell
from simulator.installing import simulated_gpu
from support.models import Case
from support.reference import check, expected_outputs


class Nodes:
    """Independent nodes. An array is a run-time input; a number or a list is a constant."""

    def __init__(self, opset=22):
        self.opset, self.random = opset, np.random.default_rng(0)
        self.nodes, self.constants, self.feeds, self.expected = [], [], {}, {}

    def normal(self, *shape, dtype=np.float32):
        return np.asarray(self.random.standard_normal(shape), dtype)

    def integers(self, low, high, *shape, dtype=np.int64):
        return np.asarray(self.random.integers(low, high, shape, dtype))

    def add(self, op_type, *operands, expect=None, outputs=1, **attributes):
        """`expect` lists the results. ONNX Runtime gives them, unless every node has it."""
        name = f"{op_type}{len(self.nodes)}"
        inputs = [self._operand(f"{name}.in{n}", each) for n, each in enumerate(operands)]
        results = [f"{name}.{n}" for n in range(len(expect) if expect else outputs)]
        self.nodes.append(onnx.helper.make_node(op_type, inputs, results, name, **attributes))
        self.expected.update(zip(results, map(np.asarray, expect or ()), strict=False))
        return self

    def _operand(self, name, value):
        if isinstance(value, np.ndarray):
            self.feeds[name] = value
        elif value is not None:
            self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return "" if value is None else name

    def case(self):
        helper = onnx.helper
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = [
            onnx.ValueInfoProto(name=name) for node in self.nodes for name in node.output if name
        ]
        graph = helper.make_graph(self.nodes, "g", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} - {""}]
        return Case(helper.make_model(graph, opset_imports=opsets, ir_version=10), self.feeds, {})

    def check(self, levels=(0, 3), gpu=True):
        case = self.case()
        expected = self.expected or expected_outputs(case)
        check(case, levels, expected)
        if gpu:
            with simulated_gpu(80):
                check(case, [3], expected, target="cuda")

    def run(self):
        return list(stepwell.compile(self.case().model).run(self.feeds).values())
