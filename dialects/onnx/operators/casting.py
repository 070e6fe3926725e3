"""Cast, CastLike and BitCast."""

from stepwell.dialects.builtin import BOOL, INT8, DType
from stepwell.dialects.ir.casts import cast, narrow
from stepwell.dialects.ir.formats import INTEGER_FORMATS, bit_width, is_narrow
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.conversion.widening import Rounded, as_type
from stepwell.dialects.onnx.loading.types import to_dtype
from stepwell.dialects.scalar import Expr, bitcast


def cast_as_told(node: Node, value: Expr, dtype: DType) -> Expr:
    """A cast that heeds the node's `saturate` and `round_mode`, which concern 8-bit floats."""
    if not _is_small_float(dtype):
        return cast(value, dtype)
    rounding = node.choice("round_mode", ["up", "down", "nearest"])
    return narrow(value, dtype, bool(node.attribute("saturate", 1)), rounding)


def _is_small_float(dtype: DType) -> bool:
    return is_narrow(dtype) and dtype.itemsize == 1 and dtype not in INTEGER_FORMATS


@converts("Cast", "CastLike")
def convert(node: Node) -> Tensor:
    source, like = node.input(), node.optional(1)
    dtype = like.dtype if like else to_dtype(node.attribute("to"), f"the result of {node.label}")
    if dtype == source.dtype or (is_narrow(source.dtype) and not _is_small_float(dtype)):
        return as_type(source, dtype)
    source = source.unrounded if isinstance(source, Rounded) else source
    return node.map(lambda x: cast_as_told(node, x, dtype), source)


@converts("BitCast")
def reinterpret(node: Node) -> Tensor:
    source, dtype = node.input(), to_dtype(node.attribute("to"), f"the result of {node.label}")
    if bit_width(source.dtype) != bit_width(dtype):
        node.invalid(f"{source.dtype} and {dtype} differ in width")

    def element(at: Point) -> Expr:
        bits = cast(source[at], INT8) if source.dtype == BOOL else source[at]
        return cast(bitcast(bits, INT8), BOOL) if dtype == BOOL else bitcast(bits, dtype)

    return compute(source.shape, element)
