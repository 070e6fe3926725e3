"""What a converter for a custom operator is written with: see docs/adding-an-operator.md."""

import stepwell.dialects.onnx.operators  # noqa: F401  (first, so that a user's converter wins)
from stepwell.dialects.extents import equal, least, most
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import Point, compute, reduce, transpose
from stepwell.dialects.onnx.conversion.graph import call, expand
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.scalar import Const, Expr, Index, apply, compare, maximum, minimum, select

__all__ = [
    "Const",
    "Expr",
    "Index",
    "Node",
    "Point",
    "Tensor",
    "apply",
    "call",
    "cast",
    "compare",
    "compute",
    "converts",
    "equal",
    "expand",
    "least",
    "maximum",
    "minimum",
    "most",
    "reduce",
    "reshape",
    "select",
    "transpose",
]
