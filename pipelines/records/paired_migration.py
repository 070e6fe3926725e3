"""Carries the records of release 0.1.0 over to the kernels of a model that it imported otherwise.

That release rounded 16-bit floats after each node, and unrolled loops over sequences, so its
kernels cannot be derived from today's. The model is planned both ways, and kernels are paired by
the node with which they start; or end, where they may now start by fetching a sequence's item.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx
from mlir import ir

from stepwell.dialects.builtin import get_attribute, new_context
from stepwell.dialects.ir import func
from stepwell.dialects.onnx.conversion.cuts import RunTimeValueError
from stepwell.dialects.onnx.importer import import_model
from stepwell.dialects.onnx.loading.library import subgraphs
from stepwell.dialects.onnx.loading.signature import OpenShapeError, Shapes
from stepwell.dialects.targets.target import Target
from stepwell.passes.graph.outlining import kind_of
from stepwell.pipelines.manager.pipeline import GRAPH_PHASES, Pipeline
from stepwell.pipelines.records.applying import with_records
from stepwell.pipelines.records.log import Record
from stepwell.pipelines.records.migration import earlier_names

_HALVES = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}


def carried_over(
    records: Sequence[Record],
    model: onnx.ModelProto,
    shapes: Shapes,
    target: Target,
    pipeline: Pipeline,
) -> list[Record]:
    """Copies of `records` under the names of today's kernels, for those that have none."""
    if not records or not (_has_halves(model.graph) or _loops_over_sequences(model.graph)):
        return []
    layers = with_records(pipeline, (each for each in records if kind_of(each.task) == "layer"))

    def names(as_in_0_1_0: bool) -> dict[Hashable, list[str]]:
        with new_context():
            module, _ = import_model(model, shapes, as_in_0_1_0)
            target.attach_to(module)
            layers.run(module, *GRAPH_PHASES)
            return _names_by_place(
                module, slice(1) if _has_halves(model.graph) else slice(-1, None)
            )

    try:
        old, tasks = names(True), {each.task for each in records}
    except (OpenShapeError, RunTimeValueError):  # there is no one program to pair
        return []
    pairs = {
        (earlier, own[0])
        for place, own in names(False).items()
        if tasks.isdisjoint(own)
        for earlier in old.get(place, ())
    }
    renamings = sorted(pairs)
    return [replace(r, task=name) for r in records for was, name in renamings if was == r.task]


def _has_halves(graph: onnx.GraphProto) -> bool:
    types = {each.type.tensor_type.elem_type for each in graph.input}
    return not _HALVES.isdisjoint(types | {each.data_type for each in graph.initializer})


def _loops_over_sequences(graph: onnx.GraphProto, is_body: bool = False) -> bool:
    return any(
        (is_body and node.op_type in ("SequenceAt", "SequenceInsert"))
        or any(_loops_over_sequences(inner, True) for inner in subgraphs(node))
        for node in graph.node
    )


def _names_by_place(module: ir.Module, node: slice) -> dict[Hashable, list[str]]:
    """The name of each kernel that @main calls, and then its earlier names."""
    functions, seen = func.functions(module), Counter[Hashable]()
    names: dict[Hashable, list[str]] = {}
    for call in functions[func.MAIN].calls:
        kernel = functions[func.callee(call)]
        start = kind_of(kernel.name), *get_attribute(call, func.NODES, ())[node]
        seen[start] += 1
        names[start, seen[start]] = [kernel.name, *earlier_names(kernel, module)]
    return names
