"""Rewrites 2-D convolutions by Winograd's algorithm, where that is estimated to be faster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from mlir import ir

from stepwell.dialects import affine
from stepwell.dialects.builtin import FLOAT32, before, erase_unused
from stepwell.dialects.contraction import Convolution
from stepwell.dialects.device import Gpu
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.scalar import Const, Expr
from stepwell.dialects.tensor import Pad, Tensor, dense
from stepwell.dialects.toom_cook import transforms
from stepwell.dialects.winograd import TILES, ConvolutionShape, WinogradLayer
from stepwell.dialects.winograd_guard import Guard
from stepwell.passes.algorithm import Algorithm
from stepwell.passes.base import Pass
from stepwell.passes.cpu import winograd_cost as cpu_cost
from stepwell.passes.cuda import winograd_cost as gpu_cost
from stepwell.passes.graph.conditioning import ill_conditioned_use
from stepwell.passes.graph.rewriting import (
    constant_values,
    decline,
    main_function,
    reductions,
    replace_result,
)
from stepwell.runtime.errors import UsageError

AlgorithmChooser = Callable[[ConvolutionShape, ir.Module], WinogradLayer | None]


@dataclass(frozen=True)
class Winograd(Pass):
    """Choose a tile, or the direct algorithm, for each channels-last layer."""

    name = "winograd"
    tile: int = 0
    """2 to 6 is used for every layer that can take it. 0 leaves it to `choose`."""
    choose: AlgorithmChooser | None = field(default=None, repr=False)
    """By default, the target's estimate of cycles."""

    def __post_init__(self) -> None:
        if self.tile not in (0, *TILES):
            raise UsageError(
                f"Winograd has no tile {self.tile!r}. Choose 2 to 6, or 0 for the best."
            )

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        constants = constant_values(main)
        for op, generic in reductions(main, least_loops=2):
            if (convolution := Convolution.of(generic)) is None:
                continue
            noted = Algorithm.of(generic)
            if obstacle := _obstacle(convolution, constants, module):
                decline(op, f"no Winograd: {obstacle}")
            elif not (layer := self._layer_for(_shape_of(convolution), noted, module)):
                how = "was measured" if noted else "is estimated"
                decline(op, f"no Winograd: the direct algorithm {how} to be faster")
            elif use := ill_conditioned_use(op.result):
                decline(op, f"no Winograd: the result reaches {use}")
            else:
                with before(op):
                    replace_result(op, _rewrite(convolution, layer))
        erase_unused(main.block)

    def _layer_for(
        self, shape: ConvolutionShape, noted: Algorithm | None, module: ir.Module
    ) -> WinogradLayer | None:
        costs = gpu_cost if Gpu.is_attached_to(module) else cpu_cost
        if (chosen := Algorithm(self.tile) if self.tile in shape.tiles else noted) is None:
            return (self.choose or costs.choose_algorithm)(shape, module)
        if not chosen.tile:
            return None
        usual: WinogradLayer = costs.layer_with_tile(shape, chosen.tile, module)
        return replace(usual, chunk=chosen.chunk or usual.chunk, panel=chosen.panel or usual.panel)


def winograd_shape(
    convolution: Convolution, constants: set[ir.Value], module: ir.Module
) -> ConvolutionShape | None:
    """None for a layer that Winograd cannot take."""
    return None if _obstacle(convolution, constants, module) else _shape_of(convolution)


def _obstacle(convolution: Convolution, constants: set[ir.Value], module: ir.Module) -> str | None:
    contraction, sliding = convolution.contraction, convolution.sliding
    kernel, strides = contraction.generic.window[:-1], [axis.stride for axis in sliding]
    if len(sliding) != len(kernel):
        return "the layer was split by phase"
    spelled = f"the kernel is {'x'.join(map(str, kernel))}"
    spelled += f" with stride {max(strides)}" * (max(strides) > 1)
    if len(kernel) != 2 or contraction.generic.rank != 4:
        return spelled
    n, y, x, k, r, s, c = affine.loops(7)
    channels_last = n, y * strides[0] + r, x * strides[1] + s, c
    is_classic = kernel == (3, 3) and max(strides) == 1
    precision = Gpu.of(module).precision if Gpu.is_attached_to(module) else "fp32"
    obstacles = {
        spelled: not (is_classic if Gpu.is_attached_to(module) else _shape_of(convolution).tiles),
        "the kernel is dilated": any(axis.dilation > 1 for axis in sliding),
        "the layer has groups": convolution.is_grouped,
        f"the type is {contraction.data.dtype}": contraction.data.dtype != FLOAT32,
        f"the precision is {precision}": precision != "fp32",
        "the filters are not constant": contraction.weights.tensor.value not in constants,
        "the image is not channels-last": contraction.data.map != channels_last
        or set(contraction.weights.map or ()) != {k, r, s, c},
    }
    return next((why for why, applies in obstacles.items() if applies), None)


def _shape_of(convolution: Convolution) -> ConvolutionShape:
    generic, strides = convolution.contraction.generic, (a.stride for a in convolution.sliding)
    batch, height, width, features = generic.shape
    sizes = batch, height, width, convolution.channels, features
    return ConvolutionShape(*sizes, kernel=generic.window[:-1], strides=tuple(strides))


def _rewrite(convolution: Convolution, layer: WinogradLayer) -> Tensor:
    matrices = list(map(transforms, layer.distinct_lines))
    image = _padded_to_whole_tiles(convolution.contraction.data.tensor, layer)
    packed = _packed_filters(convolution, layer)
    filters = _transformed_filters(packed, layer)
    inputs = [dense(each.input.astype(FLOAT32)) for each in matrices]
    products = layer.product_stage(layer.input_stage(image, inputs).build(), filters).build()
    outputs = [dense(each.output.astype(FLOAT32)) for each in matrices]
    return Guard(layer).around(layer.output_stage(products, outputs).build(), image, packed)


def _padded_to_whole_tiles(image: Tensor, layer: WinogradLayer) -> Tensor:
    zero, none = Const(0, FLOAT32), (0,) * image.rank
    pad = Pad.of(image.producer)
    if pad is None or pad.fill != zero:
        pad = Pad(image, none, none, zero)
    missing = np.maximum(0, np.subtract(layer.padded_image_shape, image.shape))
    return Pad(pad.source, pad.low, tuple((missing + pad.high).tolist()), zero).build()


def _packed_filters(convolution: Convolution, layer: WinogradLayer) -> Tensor:
    """In panels, so that the transform and the direct algorithm both run on whole vectors."""
    weights = convolution.contraction.weights
    chunks, _, _, panels, channels, panel = layer.filter_shape
    loops = [index.bare_loop or 0 for index in weights.map or ()]
    high = tuple((chunks * layer.chunk - layer.features) * (n == 3) for n in loops)
    padded = Pad(weights.tensor, (0,) * len(loops), high, Const(0, FLOAT32)).build()

    def packed_weight(at: Point) -> Expr:
        chunk, panel_number, r, s, c, lane = at
        by_loop = {3: chunk * layer.chunk + panel_number * panel + lane, 4: r, 5: s, 6: c}
        return padded[[by_loop[n] for n in loops]]

    return compute((chunks, panels, *layer.kernel, channels, panel), packed_weight)


def _transformed_filters(packed: Tensor, layer: WinogradLayer) -> Tensor:
    down, across = (transforms(line).filter for line in layer.lines)
    both_axes = dense(np.einsum("ar,bs->abrs", down, across).astype(FLOAT32))

    def term(at: Point, tap: Point) -> Expr:
        chunk, a, b, panel_number, c, lane = at
        return both_axes[a, b, *tap] * packed[chunk, panel_number, *tap, c, lane]

    return reduce("add", layer.filter_shape, layer.kernel, term)
