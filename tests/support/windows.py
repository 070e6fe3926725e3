"""Convolutions and pools in NumPy, tap by tap, from the text of the ONNX specification.

ONNX Runtime and onnx.reference each get some corners of these wrong.
"""

import itertools
import math

import numpy as np


def convolve(image, filters, groups, strides, dilations, pads, auto_pad):
    windows = _windows(image, filters.shape[2:], strides, dilations, pads, auto_pad, False)
    total = 0
    for taps, (pixels, real, _) in windows.items():
        grouped = np.where(real, pixels, 0).reshape(len(image), groups, -1, *pixels.shape[2:])
        weights = filters[:, :, *taps].reshape(groups, -1, filters.shape[1])
        total = total + np.einsum("ngc...,gmc->ngm...", grouped, weights)
    return total.reshape(len(image), len(filters), *total.shape[3:]).astype(image.dtype)


def pool(kind, image, kernel, strides, dilations, pads, auto_pad, ceil_mode, count_padding=False):
    taps = _windows(image, kernel, strides, dilations, pads, auto_pad, ceil_mode).values()
    if kind == "max":
        return np.max([np.where(real, x, -np.inf) for x, real, _ in taps], 0).astype(image.dtype)
    count = sum(padded if count_padding else real for _, real, padded in taps)
    total = sum(np.where(real, x, 0) for x, real, _ in taps)
    return (total / np.maximum(count, 1)).astype(image.dtype)


def convolve_transposed(image, filters, groups, strides, dilations, begins, sizes):
    """Each pixel is scattered through each tap. `begins` are cropped, and `sizes` kept."""
    batch, _, *extents = image.shape
    kernel = filters.shape[2:]
    rows = list(zip(extents, kernel, strides, dilations, begins, sizes, strict=True))
    room = [max((n - 1) * s + (k - 1) * d + 1, b + size) for n, k, s, d, b, size in rows]
    full = np.zeros((batch, groups * filters.shape[1], *room))
    grouped = image.astype(np.float64).reshape(batch, groups, -1, *extents)
    for taps in itertools.product(*map(range, kernel)):
        weights = filters[:, :, *taps].reshape(groups, -1, filters.shape[1])
        terms = np.einsum("ngc...,gcm->ngm...", grouped, weights).reshape(batch, -1, *extents)
        axes = zip(taps, dilations, extents, strides, strict=True)
        full[:, :, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in axes)] += terms
    kept = (slice(begin, begin + size) for begin, size in zip(begins, sizes, strict=True))
    return full[:, :, *kept].astype(image.dtype)


def _windows(image, kernel, strides, dilations, pads, auto_pad, ceil_mode):
    """For each tap: the pixels that it meets, which are real, and which are real or padding."""
    rank = len(kernel)
    pads = pads if auto_pad == "NOTSET" else [0] * 2 * rank
    rows = zip(image.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    axes = [_axis(*row, auto_pad, ceil_mode) for row in rows]
    windows = {}
    for taps in itertools.product(*map(range, kernel)):
        at = np.ix_(
            *(starts + t * d for (starts, _), t, d in zip(axes, taps, dilations, strict=True))
        )
        real = padded = True
        for positions, size, (_, end) in zip(at, image.shape[2:], axes, strict=True):
            real, padded = real & (positions >= 0) & (positions < size), padded & (positions < end)
        clipped = (np.clip(p, 0, size - 1) for p, size in zip(at, image.shape[2:], strict=True))
        windows[taps] = image[:, :, *clipped].astype(np.float64), real, padded
    return windows


def _axis(size, taps, stride, dilation, before, after, auto_pad, ceil_mode):
    """Where each window starts, and where the padding ends."""
    span = (taps - 1) * dilation + 1
    if auto_pad.startswith("SAME"):
        count = math.ceil(size / stride)
        total = max(0, (count - 1) * stride + span - size)
        before = total // 2 if auto_pad == "SAME_UPPER" else (total + 1) // 2
        after = total - before
    else:
        rounded = math.ceil if ceil_mode else math.floor
        count = rounded((size + before + after - span) / stride) + 1
        count -= ceil_mode and (count - 1) * stride >= size + before
    return np.arange(count) * stride - before, size + after
