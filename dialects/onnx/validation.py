"""Checks a model against ONNX's operator schemas before it is converted."""

import onnx

from stepwell.dialects.builtin import DType
from stepwell.dialects.onnx.node import CONVERTERS, Node
from stepwell.dialects.onnx.types import schema_type
from stepwell.runtime.errors import ModelError, UnsupportedError

OLDEST_OPSET = 7

_DEFAULT_DOMAINS = ("", "ai.onnx")
_NAMES_LISTED = 5


def node_name(node: onnx.NodeProto, position: int) -> str:
    """The node's own name, or one made from its operator and its place in the graph."""
    return str(node.name or f"{node.op_type}#{position}")


def require_supported_operators(graph: onnx.GraphProto) -> None:
    unsupported: dict[str, list[str]] = {}
    for position, node in enumerate(graph.node):
        standard = node.domain in _DEFAULT_DOMAINS
        if not standard or node.op_type not in CONVERTERS:
            operator = node.op_type if standard else f"{node.domain}.{node.op_type}"
            unsupported.setdefault(operator, []).append(repr(node_name(node, position)))
    if unsupported:
        lines = [f"  {operator}: {_abridged(names)}" for operator, names in unsupported.items()]
        raise UnsupportedError(
            "the model uses operators that Stepwell does not support:\n"
            + "\n".join(lines)
            + "\nExport it without them; docs/operators.md lists what is supported."
        )


def default_opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
    if not versions:
        raise ModelError("the model names no ONNX opset, and may be truncated. Export it again.")
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= versions[0] <= newest:
        raise UnsupportedError(
            f"the model has opset {versions[0]}, but Stepwell reads {OLDEST_OPSET} to {newest}. "
            "Export it with one of those, or convert it with onnx.version_converter."
        )
    return int(versions[0])


def check_node(node: Node) -> None:
    """Check the node's attributes, and the number and types of its operands."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": node.opset}
    proto = node.proto
    if proto.domain:
        proto = onnx.NodeProto.FromString(proto.SerializeToString())
        proto.domain = ""
    try:
        onnx.checker.check_node(proto, context)
    except (onnx.checker.ValidationError, ValueError) as error:
        node.invalid(str(error).splitlines()[0].rstrip("."))
    _check_types(node, onnx.defs.get_schema(node.op_type, node.opset))


def _check_types(node: Node, schema: onnx.defs.OpSchema) -> None:
    formals = schema.inputs
    bound: dict[str, DType] = {}
    for position, tensor in enumerate(node.operands):
        if tensor is None:
            continue
        formal = formals[min(position, len(formals) - 1)]
        if schema_type(tensor.dtype) not in formal.types:
            node.invalid(f"input {formal.name} cannot be {tensor.dtype} in opset {node.opset}")
        first = bound.setdefault(formal.type_str, tensor.dtype)
        if first != tensor.dtype:
            node.invalid(f"inputs that must share a type are {first} and {tensor.dtype}")


def _abridged(names: list[str]) -> str:
    rest = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {rest} more" if rest > 0 else "")
