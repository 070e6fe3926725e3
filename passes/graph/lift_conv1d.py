"""Makes a 1-D convolution a 2-D one of height 1, so that Winograd's algorithm can take it."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.algorithms.winograd import ConvolutionShape
from stepwell.dialects.builtin import FLOAT32, before, erase_unused
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.tensor import Pad, Tensor, reshape
from stepwell.dialects.linalg import Point, reduce
from stepwell.dialects.scalar import Expr
from stepwell.dialects.views.contraction import Convolution
from stepwell.passes.base import Pass
from stepwell.passes.graph.conditioning import ill_conditioned_use
from stepwell.passes.graph.rewriting import (
    constant_values,
    main_function,
    reductions,
    replace_result,
)
from stepwell.passes.target_info import target_info

_BATCH, _COLUMN, _FEATURE, _TAP, _CHANNEL = affine.loops(5)


@dataclass(frozen=True)
class LiftConv1d(Pass):
    """Only where Winograd is estimated to be faster. No data moves."""

    name = "lift-lines"

    def apply(self, module: ir.Module) -> None:
        main, target = main_function(module), target_info(module)
        constants = constant_values(main)
        for op, generic in reductions(main, least_loops=2):
            layer = Convolution.of(generic) if generic.rank == 3 else None
            shape = _lifted_shape(layer, constants) if layer else None
            pays = shape and target.choose_winograd(shape)
            if layer and shape and pays and not ill_conditioned_use(op.result):
                with before(op):
                    replace_result(op, reshape(_lifted(layer, shape), generic.shape))
        erase_unused(main.block)


def _lifted_shape(layer: Convolution, constants: set[ir.Value]) -> ConvolutionShape | None:
    """None but for a dense, channels-last float32 layer with constant filters."""
    contraction, generic = layer.contraction, layer.contraction.generic
    data, weights = contraction.operands
    stride = layer.sliding[0].stride if layer.sliding else 1
    is_plain = (
        data.map == (_BATCH, _COLUMN * stride + _TAP, _CHANNEL)
        and len(generic.window) == 2
        and set(weights.map or ()) == {_FEATURE, _TAP, _CHANNEL}
        and data.dtype == FLOAT32
        and not contraction.limits
    )
    if not is_plain or weights.tensor.value not in constants:
        return None
    (batch, width, features), (taps, channels) = generic.shape, generic.window
    return ConvolutionShape(batch, 1, width, channels, features, (1, taps), (1, stride))


def _lifted(layer: Convolution, shape: ConvolutionShape) -> Tensor:
    data, weights = layer.contraction.operands
    image, filters = _with_height(data.tensor), _with_height(weights.tensor)

    def term(at: Point, tap: Point) -> Expr:
        (batch, row, column, feature), (row_tap, column_tap, channel) = at, tap
        loops = {_FEATURE: feature, _TAP: column_tap, _CHANNEL: channel}
        first, *rest = (loops[index] for index in weights.map or ())
        pixel = image[batch, row + row_tap, column * shape.strides[1] + column_tap, channel]
        return pixel * filters[first, row_tap, *rest]

    result = shape.batch, 1, shape.width, shape.features
    return reduce("add", result, (*shape.kernel, shape.channels), term)


def _with_height(tensor: Tensor) -> Tensor:
    """A border is added afterwards, so that Winograd can widen it."""
    if pad := Pad.of(tensor.producer):
        low, high = ((side[0], 0, *side[1:]) for side in (pad.low, pad.high))
        return Pad(_with_height(pad.source), low, high, pad.fill).build()
    return reshape(tensor, (tensor.shape[0], 1, *tensor.shape[1:]))
