"""Rounded weights shift each feature's mean. The bias can take that shift back."""

import numpy as np
import onnx

from stepwell.runtime.errors import UsageError
from stepwell.runtime.memory import Array
from stepwell.tools.quantize.float_graph import attribute, feature_axis


def is_correctable(layer: onnx.NodeProto) -> bool:
    """Whether it takes a bias, and each result uses every weight of its feature, as they are."""
    is_plain = attribute(layer, "alpha", 1) == attribute(layer, "beta", 1) == 1
    return layer.op_type in ("Conv", "Gemm") and is_plain and not attribute(layer, "transA")


def mean_shift(
    layer: onnx.NodeProto, exact: Array, rounded: Array, scales: Array, means: Array
) -> Array:
    """For each feature, given the mean of each channel of the input. Padding is ignored."""
    exact_sums, rounded_sums = (
        np.moveaxis(weights, feature_axis(layer), 0).sum(tuple(range(2, exact.ndim)), np.float64)
        for weights in (exact, rounded)
    )
    errors = rounded_sums * scales[:, None] - exact_sums
    groups = attribute(layer, "group", 1)
    if means.size != groups * errors.shape[1]:
        raise UsageError(f"the profile's means do not suit layer {layer.name!r}. Calibrate again.")
    by_group = errors.reshape(groups, -1, errors.shape[1]) * means.reshape(groups, 1, -1)
    shift: Array = by_group.sum(axis=-1).reshape(-1)
    return shift
