"""DFT, STFT and MelWeightMatrix."""

import math

import numpy as np

from stepwell.dialects.algorithms.fourier import Fourier, resized
from stepwell.dialects.builtin import FLOAT32, FLOAT64
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import Point, compute, transpose
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.loading.types import to_dtype
from stepwell.dialects.onnx.operators.movement import Span, take
from stepwell.dialects.scalar import Expr, Index, compare, select

_LONGEST_TRANSFORM = 1 << 24  # its tables have several entries for each point


@converts("DFT")
def dft(node: Node) -> Tensor:
    source = _complex_input(node)
    axis = node.scalar(2, -2) if node.opset >= 20 else node.attribute("axis", 1)
    if (axis := node.axis(axis, source.rank)) == source.rank - 1:
        node.invalid("the last axis holds the parts of a number, and cannot be transformed")
    inverse, onesided = (bool(node.attribute(name)) for name in ("inverse", "onesided"))
    given, parts = source.shape[axis], source.shape[-1]
    length = _checked_length(node, node.scalar(1, 2 * given - 2 if inverse and onesided else given))
    if onesided and parts != 1 + inverse:
        node.invalid("onesided takes a real signal, or with inverse a complex spectrum")
    order = [*(n for n in range(source.rank) if n != axis), axis]
    batch = [source.shape[n] for n in order[:-2]]
    signal = reshape(transpose(source, order), (math.prod(batch), parts, given))
    result = (_inverse if inverse else _forward)(node, signal, length, onesided)
    return transpose(reshape(result, (*batch, *result.shape[1:])), np.argsort(order).tolist())


@converts("STFT")
def stft(node: Node) -> Tensor:
    source, step, window = _complex_input(node), node.scalar(1), node.optional(2)
    if source.rank != 3:
        node.invalid(f"the signal must have 3 dimensions, not shape {list(source.shape)}")
    (batch, given, parts), onesided = source.shape, bool(node.attribute("onesided", 1))
    length = _checked_length(node, node.scalar(3, window.size if window else given))
    if step < 1 or length > given or (window and window.shape != (length,)):
        node.invalid(f"frames of {length} in steps of {step} do not suit the signal and the window")
    if onesided and parts == 2:
        node.invalid("onesided takes a real signal")
    count = (given - length) // step + 1

    def element(at: Point) -> Expr:
        sample = source[at[0], at[1] * min(step, given) + at[3], at[2]]
        return sample * window[at[3]] if window else sample

    frames = reshape(
        compute((batch, count, parts, length), element), (batch * count, parts, length)
    )
    spectra = _forward(node, frames, length, onesided)
    return transpose(reshape(spectra, (batch, count, *spectra.shape[1:])), (0, 1, 3, 2))


def _complex_input(node: Node) -> Tensor:
    source = node.input(0, least_rank=2)
    if source.shape[-1] not in (1, 2):
        node.invalid(f"the last axis of shape {list(source.shape)} must have extent 1 or 2")
    return source


def _checked_length(node: Node, length: int) -> int:
    if length < 1:
        node.invalid(f"a transform cannot have {length} points")
    if length > _LONGEST_TRANSFORM:
        node.unsupported(f"a transform of over {_LONGEST_TRANSFORM} points", "Shorten it")
    return length


def _forward(node: Node, signal: Tensor, length: int, onesided: bool) -> Tensor:
    spectrum = Fourier(node.table).transform(resized(signal, length))
    return resized(spectrum, length // 2 + 1) if onesided else spectrum


def _inverse(node: Node, spectrum: Tensor, length: int, onesided: bool) -> Tensor:
    """Only the real part of a one-sided inverse is kept, so a bin can stand in for its mirror."""
    if onesided:
        bins = np.arange(length // 2 + 1)
        copies = node.table(np.where(2 * bins % length, 2, 1).astype(spectrum.dtype))
        spectrum = node.map(Expr.__mul__, resized(spectrum, bins.size), copies)
    signal = Fourier(node.table, sign=1).transform(resized(spectrum, length))
    return node.map(lambda x: x / length, take(signal, {1: Span(0, 1)}) if onesided else signal)


@converts("MelWeightMatrix")
def mel_weight_matrix(node: Node) -> Tensor:
    """The text does not place the triangles. Their corners are where ONNX's reference has them."""
    bands, length, rate, low, high = (node.scalar(position) for position in range(5))
    if not (0 <= bands <= _LONGEST_TRANSFORM and length >= 0 and 0 <= low <= high <= rate / 2 > 0):
        node.invalid(f"{bands} bands from {low} to {high} Hz do not suit a sample rate of {rate}")
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    corners = node.table(((length + 1) * 700 * np.expm1(mels) // rate).astype(np.int64))
    dtype = to_dtype(node.attribute("output_datatype", 1), f"the result of {node.label}")
    working = FLOAT64 if dtype == FLOAT64 else FLOAT32

    def element(at: Point) -> Expr:
        row, (left, peak, right) = Index(at[0]), (corners[at[1] + n] for n in range(3))
        foot = select(row < peak, left, right)
        slope = cast(row - foot, working) / cast(peak - foot, working)
        inside = select((row > left) & (row < right), slope, 0)
        return cast(select(compare("eq", row, peak), 1, inside), dtype)

    return compute((length // 2 + 1, bands), element)
