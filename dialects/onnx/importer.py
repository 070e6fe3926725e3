"""Turns an ONNX graph into a module of linalg on tensors."""

from collections.abc import Sequence

import onnx
from mlir import ir

import stepwell.dialects.onnx.operators  # noqa: F401  (registers the converters)
from stepwell.dialects.builtin import new_context
from stepwell.dialects.extents import OpenExtentError, symbols_of
from stepwell.dialects.ir import sizes
from stepwell.dialects.onnx.conversion import validation
from stepwell.dialects.onnx.conversion.builder import MainBuilder
from stepwell.dialects.onnx.conversion.cuts import RunTimeValueError
from stepwell.dialects.onnx.conversion.graph import convert_node
from stepwell.dialects.onnx.conversion.scope import Scope
from stepwell.dialects.onnx.loading.dimensions import OpenDimensions
from stepwell.dialects.onnx.loading.library import Library, domain_of
from stepwell.dialects.onnx.loading.signature import OpenShapeError, Shapes, Signature
from stepwell.runtime.errors import ModelError, UnsupportedError
from stepwell.runtime.program import TensorSpec, Weights

_MOST_ATTEMPTS = 16


def import_model(
    model: onnx.ModelProto,
    shapes: Shapes,
    as_in_0_1_0: bool = False,
    dimensions: OpenDimensions | None = None,
) -> tuple[ir.Module, Weights]:
    """The module, in the current context, and the value of each weight that @main takes.

    Without `dimensions` it is one static program, and `shapes` must leave nothing open.
    """
    opset, declared = checked_opset(model), Signature(model.graph, shapes).inputs
    inputs = dimensions.inputs(declared) if dimensions else [spec.bound() for spec in declared]
    symbols = [each.name for spec in inputs for each in symbols_of(*spec.shape)]
    initializers = [tensor.name for tensor in model.graph.initializer]
    reversed_guesses: list[int] = []
    for _ in range(_MOST_ATTEMPTS):
        module = ir.Module.create()
        main = MainBuilder(module, initializers, as_in_0_1_0, symbols if dimensions else None)
        main.sizes.reversed_guesses = reversed_guesses
        try:
            return module, _convert_graph(model, opset, inputs, module, main)
        except (ModelError, UnsupportedError) as error:
            if not main.sizes.guesses:
                raise
            reason = str(error)
        # The rest of the model may take only one of the ranks that an If can give.
        if not (untried := set(range(main.sizes.guesses)).difference(reversed_guesses)):
            break
        reversed_guesses = [n for n in reversed_guesses if n < max(untried)] + [max(untried)]
    raise OpenExtentError(f"a rank depends on sizes, and {reason}")


def _convert_graph(
    model: onnx.ModelProto,
    opset: int,
    inputs: Sequence[TensorSpec],
    module: ir.Module,
    main: MainBuilder,
) -> Weights:
    graph = model.graph
    scope = Scope(graph, main, Library.of(model))
    for spec in inputs:
        scope.define(spec.name, main.add_input(spec))
    for position, proto in enumerate(graph.node):
        convert_node(proto, validation.node_name(proto, position), opset, scope, main)
    if main.sizes.names:
        module.operation.attributes[sizes.OPEN] = ir.UnitAttr.get()
    names = dict.fromkeys(value.name for value in graph.output)
    return main.finish([(name, scope.get(name, "the graph's output")) for name in names])


def require_valid(model: onnx.ModelProto, shapes: Shapes) -> None:
    """For a tool that rewrites a model before it compiles it. Open shapes leave less to check."""
    try:
        with new_context():
            import_model(model, shapes)
    except (OpenShapeError, RunTimeValueError):
        library, opset = Library.of(model), validation.default_opset(model)
        for position, node in enumerate(model.graph.node):
            is_standard = not (domain_of(node) or library.local_function(node))
            if is_standard and (fault := validation.fault_of_form(node, opset)):
                name = validation.node_name(node, position)
                raise ModelError(f"node {name!r}: {fault}. Export the model again.") from None


def checked_opset(model: onnx.ModelProto) -> int:
    """The default domain's version, after the checks that need no shapes."""
    validation.require_supported_operators(model)
    opset = validation.default_opset(model)
    if not model.graph.output:
        raise ModelError("the graph has no outputs. Export the model again.")
    return opset
