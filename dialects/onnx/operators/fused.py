"""ONNX Runtime's fusions of normalisations and activations."""

from stepwell.dialects.builtin import FLOAT64
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.onnx.conversion.graph import call
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common.contributed import DOMAIN, FLOATS, check_form
from stepwell.dialects.onnx.operators.reduction import Axes
from stepwell.dialects.scalar import apply

_REALS = *FLOATS, FLOAT64
_SKIP_EPSILON = 1e-12


@converts("SimplifiedLayerNormalization", f"{DOMAIN}.SimplifiedLayerNormalization")
def simplified_layer_normalization(node: Node) -> list[Tensor]:
    check_form(node, {"X": _REALS, "scale": _REALS}, axis=int, epsilon=float, stash_type=int)
    source = node.input(0, least_rank=1)
    first = node.axis(node.attribute("axis", -1), source.rank)
    return _by_root_mean_square(node, source, node.input(1), first, node.attribute("epsilon", 1e-5))


@converts(f"{DOMAIN}.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(node: Node) -> list[Tensor]:
    check_form(node, dict.fromkeys(["input", "skip", "gamma", "bias"], FLOATS), epsilon=float)
    total, epsilon = _with_skip(node, node.optional(3)), node.attribute("epsilon", _SKIP_EPSILON)
    result, factor = _by_root_mean_square(node, total, node.input(2), total.rank - 1, epsilon)
    return [result, factor, factor, total]


@converts(f"{DOMAIN}.SkipLayerNormalization")
def skip_layer_normalization(node: Node) -> list[Tensor]:
    inputs = dict.fromkeys(["input", "skip", "gamma", "beta", "bias"], FLOATS)
    check_form(node, inputs, epsilon=float)
    total, epsilon = _with_skip(node, node.optional(4)), node.attribute("epsilon", _SKIP_EPSILON)
    operands = total, node.input(2), node.optional(3)
    return [*call(node, "LayerNormalization", *operands, outputs=3, epsilon=epsilon), total]


@converts(f"{DOMAIN}.Gelu", f"{DOMAIN}.BiasGelu", f"{DOMAIN}.FastGelu")
def gelu(node: Node) -> Tensor:
    check_form(node, {"X": _REALS, "bias": _REALS})
    source = _plus(node, node.input(), node.optional(1))
    return call(node, "Gelu", source, approximate="tanh" if "Fast" in node.op_type else "none")[0]


@converts(f"{DOMAIN}.QuickGelu")
def quick_gelu(node: Node) -> Tensor:
    check_form(node, {"X": _REALS}, alpha=float)
    return call(node, "Swish", node.input(), alpha=node.attribute("alpha", 1.702))[0]


def _with_skip(node: Node, bias: Tensor | None) -> Tensor:
    if node.wants_output(1) or node.wants_output(2):
        node.unsupported("an output of statistics", "Export the model for inference")
    return _plus(node, _plus(node, node.input(0, least_rank=1), node.input(1)), bias)


def _plus(node: Node, source: Tensor, addend: Tensor | None) -> Tensor:
    if addend is None:
        return source
    node.require_broadcasts(addend, source.shape)
    return node.map(lambda x, y: x + cast(y, x.dtype), source, addend)


def _by_root_mean_square(
    node: Node, source: Tensor, scale: Tensor, first: int, epsilon: float
) -> list[Tensor]:
    """Over the axes from `first` on: the result, and 1 over the root."""
    axes = Axes(source.shape, range(first, source.rank))
    squares = axes.reduce("add", lambda at: source[at] * source[at])
    factor = node.map(lambda total: 1 / apply("math.sqrt", total / axes.count + epsilon), squares)
    node.require_broadcasts(scale, source.shape)
    return [node.map(lambda x, f, s: cast(x * f, s.dtype) * s, source, factor, scale), factor]
