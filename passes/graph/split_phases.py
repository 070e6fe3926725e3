"""Rewrites a transposed convolution as one small convolution for each phase of its output.

The importer spreads the image among zeros. Along an axis with stride s, output `o` then meets
real pixels only at every s-th tap, and which taps those are depends on `o mod s` alone.
"""

from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects.builtin import before, erase_unused
from stepwell.dialects.extents import is_open, least, most
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine, ceil_div
from stepwell.dialects.ir.tensor import Pad, Spread, Tensor
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.scalar import Const, Expr
from stepwell.dialects.views.contraction import Convolution, Product, SlidingAxis
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import decline, main_function, reductions, replace_result


@dataclass(frozen=True)
class SplitPhases(Pass):
    """Take the inserted zeros, and the work on them, out of each ConvTranspose."""

    name = "split-phases"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        for op, generic in reductions(main, least_loops=2):
            if (convolution := Convolution.of(generic)) is None:
                continue
            if (spread := Spread.of(convolution.contraction.data.tensor.producer)) is None:
                continue
            axes = [_PhasedAxis.of(convolution, spread, sliding) for sliding in convolution.sliding]
            if phased := [axis for axis in axes if axis is not None]:
                with before(op):
                    replace_result(op, _by_phase(convolution, spread, phased))
            else:
                decline(
                    op, "no split by phase: each strided axis is dilated too, or has open padding"
                )
        erase_unused(main.block)


@dataclass(frozen=True)
class _PhasedAxis:
    sliding: SlidingAxis
    filter_axis: int
    stride: int
    taps: int
    last_position: Affine
    """Where an output's last tap lies, in the spread image, counted from the first real pixel."""

    @staticmethod
    def of(convolution: Convolution, spread: Spread, sliding: SlidingAxis) -> "_PhasedAxis | None":
        contraction, stride = convolution.contraction, spread.steps[sliding.axis]
        taps, tap = contraction.generic.extents[sliding.tap_loop], affine.loop(sliding.tap_loop)
        filter_map = contraction.weights.map or ()
        if is_open(taps, sliding.start, spread.starts[sliding.axis]):
            return None
        dilated = sliding.dilation > 1 and taps > 1
        if stride == 1 or sliding.stride > 1 or dilated or tap not in filter_map:
            return None
        shift = sliding.start + taps - 1 - spread.starts[sliding.axis]
        last = affine.loop(sliding.output_loop) + shift
        return _PhasedAxis(sliding, filter_map.index(tap), stride, taps, last)

    @property
    def phase_taps(self) -> int:
        """The most taps that any phase has."""
        return ceil_div(self.taps, self.stride)

    @property
    def phase(self) -> Affine:
        return self.last_position % self.stride

    @property
    def tap(self) -> Affine:
        """Counts real pixels back from the last one in the window."""
        return affine.loop(self.sliding.tap_loop)

    @property
    def pixel(self) -> Affine:
        return self.last_position // self.stride - self.tap


def _by_phase(convolution: Convolution, spread: Spread, axes: list[_PhasedAxis]) -> Tensor:
    contraction = convolution.contraction
    generic, extents = contraction.generic, list(contraction.generic.extents)
    for axis in axes:
        extents[axis.sliding.tap_loop] = axis.phase_taps
    image, indices = _image(spread, axes, extents), list(contraction.data.map or ())
    for axis in axes:
        indices[axis.sliding.axis] = axis.pixel - least(0, axis.pixel.bounds(extents)[0])
    filters = _filters_by_phase(contraction.weights.tensor, axes)
    weight = filters[*(contraction.weights.map or ()), *(axis.phase for axis in axes)]
    # A phase with fewer taps skips the rest. Multiplying by zero would turn infinities into NaN.
    uneven = [axis for axis in axes if axis.taps % axis.stride]
    limits = tuple((axis.tap * axis.stride + axis.phase, axis.taps) for axis in uneven)
    term = Product(image[indices], weight, contraction.limits + limits).term
    return replace(generic, body=term, window=tuple(extents[generic.rank :])).build()


def _image(spread: Spread, axes: list[_PhasedAxis], extents: list[int]) -> Tensor:
    """The image with zeros only around it along `axes`, and spread as before along the others."""
    starts, shape, steps = list(spread.starts), list(spread.shape), list(spread.steps)
    for axis in axes:
        number, (low, high) = axis.sliding.axis, axis.pixel.bounds(extents)
        starts[number], steps[number] = most(0, -low), 1
        shape[number] = starts[number] + most(high + 1, spread.source.shape[number])
    return Spread(spread.source, tuple(starts), tuple(shape), tuple(steps)).build()


def _filters_by_phase(filters: Tensor, axes: list[_PhasedAxis]) -> Tensor:
    """The filters with `phase_taps` taps along each axis, and a further axis for each phase."""
    low, shape = [0] * filters.rank, list(filters.shape)
    for axis in axes:
        low[axis.filter_axis] = -axis.taps % axis.stride
        shape[axis.filter_axis] = axis.phase_taps
    padded = Pad(filters, tuple(low), (0,) * filters.rank, Const(0, filters.dtype)).build()

    def element(at: Point) -> Expr:
        indices = list(at[: filters.rank])
        for axis, phase in zip(axes, at[filters.rank :], strict=True):
            back = indices[axis.filter_axis] * axis.stride + phase
            indices[axis.filter_axis] = padded.shape[axis.filter_axis] - 1 - back
        return padded[indices]

    return compute([*shape, *(axis.stride for axis in axes)], element)
