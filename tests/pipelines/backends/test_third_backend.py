"""A backend from outside the package: it interprets each planned kernel with NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest
from mlir import ir

import stepwell
from stepwell.dialects.ir import func
from stepwell.dialects.scalar import Apply, Const, walk
from stepwell.dialects.targets.target import Target
from stepwell.passes import target_info
from stepwell.passes.fusion.fuse_kernels import FuseKernels
from stepwell.passes.memory.plan_memory import PlanMemory
from stepwell.passes.nests.nest import Access
from stepwell.passes.nests.reader import read_parts
from stepwell.pipelines.backends import registry
from stepwell.pipelines.backends.base import Backend
from stepwell.pipelines.backends.levels import graph_passes
from stepwell.pipelines.backends.manifest import read_manifest
from stepwell.pipelines.profiling.stepping import calls_with_memory
from support.models import graph
from support.reference import check

OPS = {
    "arith.addf": np.add,
    "arith.mulf": np.multiply,
    "arith.cmpf": np.less,
    "arith.select": np.where,
}


@dataclass(frozen=True)
class Abacus(Target):
    ATTRIBUTE, KIND = "test.abacus", "abacus"

    rods: int = 9


class AbacusModel(stepwell.Model):
    def __init__(self, planned, weights):
        super().__init__(read_manifest(planned))
        self._planned, self._weights = planned, weights

    def run(self, feeds, out=None):
        functions = func.functions(self._planned)
        with self._planned.context, ir.Location.unknown():
            for call, blocks in calls_with_memory(self._planned, self._weights, feeds):
                views = [blocks[o.block][o.offset :][: o.size].view(o.dtype) for o in call.operands]
                kernel = functions[call.kernel]
                for nest in read_parts(kernel):
                    interpret(nest, dict(zip(kernel.arguments, views, strict=True)))
        arrays = zip(self.outputs, blocks[1 + len(self.inputs) :], strict=False)
        return {spec.name: block.view(spec.dtype).reshape(spec.shape) for spec, block in arrays}


def interpret(nest, memory):
    grid = np.indices(nest.extents, sparse=True)

    def offsets(access):
        terms = (factor * grid[loop] for loop, factor in access.offset.terms)
        return sum(terms, access.offset.constant)

    def value(root, total=None):
        values = {}
        for node in walk(root):
            match node:
                case Const(number):
                    values[node] = np.float32(number)
                case Access(buffer):
                    values[node] = memory[buffer.memory][offsets(node)]
                case Apply(op, operands):
                    values[node] = OPS[op](*map(values.get, operands))
                case _:
                    values[node] = total
        return values[root]

    total = nest.term and value(nest.term).sum(nest.reduced, keepdims=True)
    places, results = np.broadcast_arrays(offsets(nest.output), value(nest.result, total))
    memory[nest.output.buffer.memory][places] = results


class AbacusBackend(Backend):
    name, targets, description = "abacus", ("abacus",), Abacus

    @classmethod
    def named(cls, target, threads, precision, device):
        return cls(Abacus())

    @classmethod
    def standard_pipeline(cls, level):
        return stepwell.Pipeline(graph_passes(level), (FuseKernels(),), (PlanMemory(),))

    def build(self, planned, pipeline, weights):
        return AbacusModel(planned, weights)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "BACKENDS", dict(registry.BACKENDS))
    monkeypatch.setattr(target_info, "REGISTRY", list(target_info.REGISTRY))
    registry.register(AbacusBackend)


NETWORK = graph(
    "float[1,16,12,12] x, float[16,16,3,3] w_, float[16] w_bias, float[2304,5] w_last",
    "c = Conv <pads = [1,1,1,1]> (x, w_, w_bias)  r = Relu (c)  f = Flatten (r)"
    "  y = MatMul (f, w_last)",
)


def test_it_runs_a_model_at_every_level():
    check(NETWORK, target="abacus")
    assert isinstance(stepwell.compile(NETWORK.model, "abacus"), AbacusModel)


def test_the_shared_passes_ask_it_and_say_why_they_decline():
    text = stepwell.emit(NETWORK.model, "kernels", "abacus")
    assert "test.abacus = {rods = 9" in text
    assert "no Winograd: the target has no emitter for it" in text


def test_it_takes_open_shapes():
    case = graph("float[3,8] x, float[8,4] w_", "y = MatMul (x, w_)")
    case.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    check(case, levels=[3], target="abacus")


def test_what_it_lacks_is_refused_by_name():
    with pytest.raises(stepwell.UnsupportedError, match="'abacus' cannot print the stage `llvm`"):
        stepwell.emit(NETWORK.model, "llvm", "abacus")
    with pytest.raises(stepwell.UsageError, match=r"Choose from: cpu, .*cuda, .*abacus"):
        stepwell.compile(NETWORK.model, "slide-rule")
