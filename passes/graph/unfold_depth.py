"""Makes a 3-D convolution a batch of 2-D ones, so that Winograd's algorithm can take it."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.algorithms.winograd import ConvolutionShape
from stepwell.dialects.builtin import FLOAT32, before, erase_unused
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.tensor import Load, Pad, Tensor, reshape
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.scalar import Const, Expr
from stepwell.dialects.views.contraction import Contraction
from stepwell.passes.base import Pass
from stepwell.passes.graph.conditioning import ill_conditioned_use
from stepwell.passes.graph.rewriting import (
    constant_values,
    main_function,
    reductions,
    replace_result,
)
from stepwell.passes.target_info import target_info

_LOOPS = affine.loops(9)
_BATCH, _DEPTH, _ROW, _COLUMN, _FEATURE, _DEPTH_TAP, _ROW_TAP, _COLUMN_TAP, _CHANNEL = _LOOPS


@dataclass(frozen=True)
class UnfoldDepth(Pass):
    """The depth taps join the channels, by a copy that Winograd must be estimated to repay."""

    name = "unfold-depth"

    def apply(self, module: ir.Module) -> None:
        main, target = main_function(module), target_info(module)
        constants = constant_values(main)
        for op, generic in reductions(main, least_loops=4):
            layer = Contraction.of(generic)
            if layer and _is_3x3_in_each_plane(layer) and layer.weights.tensor.value in constants:
                batch, depth, height, width, features = generic.shape
                taps, *_, channels = generic.window
                shape = ConvolutionShape(batch * depth, height, width, taps * channels, features)
                pays = target.choose_winograd(shape, is_copied=True)
                if pays and not ill_conditioned_use(op.result):
                    with before(op):
                        replace_result(op, reshape(_planar(layer, shape), generic.shape))
        erase_unused(main.block)


def _is_3x3_in_each_plane(layer: Contraction) -> bool:
    """The depth may have any stride, dilation and number of taps."""
    generic, indices = layer.generic, set(layer.data.map or ())
    if (generic.rank, generic.window[1:-1]) != (5, (3, 3)) or layer.data.dtype != FLOAT32:
        return False
    plane = {_ROW + _ROW_TAP, _COLUMN + _COLUMN_TAP}
    others = _BATCH + _DEPTH + _DEPTH_TAP + _CHANNEL
    filters = _FEATURE + _DEPTH_TAP + _ROW_TAP + _COLUMN_TAP + _CHANNEL
    return (
        not layer.limits
        and plane <= indices
        and all(index.loops <= others.loops for index in indices - plane)
        and all(index.loops <= filters.loops for index in layer.weights.map or ())
    )


def _planar(layer: Contraction, shape: ConvolutionShape) -> Tensor:
    taps, *_, channels = layer.generic.window

    def weight(at: Point) -> Expr:
        loops = _FEATURE, _ROW_TAP, _COLUMN_TAP, _DEPTH_TAP, _CHANNEL
        return _at(layer.weights, layer.weights.tensor, dict(zip(loops, at, strict=True)))

    filters = compute((shape.features, 3, 3, taps, channels), weight)
    filters = reshape(filters, (shape.features, 3, 3, shape.channels))
    image = _unfolded(layer, shape)

    def term(at: Point, tap: Point) -> Expr:
        return image[at[0], at[1] + tap[0], at[2] + tap[1], tap[2]] * filters[at[3], *tap]

    result = shape.batch, shape.height, shape.width, shape.features
    return reduce("add", result, (3, 3, shape.channels), term)


def _unfolded(layer: Contraction, shape: ConvolutionShape) -> Tensor:
    """Each plane's border is added afterwards, so that it is not copied."""
    data, indices, zero = layer.data, layer.data.map or (), Const(0, FLOAT32)
    none = (0,) * data.tensor.rank
    pad = Pad.of(data.tensor.producer) or Pad(data.tensor, none, none, zero)
    plane = [indices.index(_ROW + _ROW_TAP), indices.index(_COLUMN + _COLUMN_TAP)]
    sides = pad.low, pad.high
    low, high = (tuple(n * (axis not in plane) for axis, n in enumerate(side)) for side in sides)
    source = Pad(pad.source, low, high, pad.fill).build()

    def element(at: Point) -> Expr:
        loops = _BATCH, _DEPTH, _ROW, _COLUMN, _DEPTH_TAP, _CHANNEL
        return _at(data, source, dict(zip(loops, at, strict=True)))

    rows, columns = (source.shape[axis] for axis in plane)
    taps, *_, channels = layer.generic.window
    copy = compute((*layer.generic.shape[:2], rows, columns, taps, channels), element)
    low, high = ((0, *(side[axis] for axis in plane), 0) for side in sides)
    return Pad(
        reshape(copy, (shape.batch, rows, columns, shape.channels)), low, high, pad.fill
    ).build()


def _at(load: Load, tensor: Tensor, values: dict[Affine, Affine]) -> Expr:
    """What `load` would read of `tensor`. The loops that have no value are 0."""
    point = [values.get(loop, Affine()) for loop in _LOOPS]
    return tensor[[index.substitute(point) for index in load.map or ()]]
