"""The size of the terms that make each element of a node's result.

An engine's rounding is in proportion to those, however far they cancel. A rule takes the node's
attributes, its reference and its operands. It gives an infinity for an element that is open, as one
is whose terms overflow in some orders.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fuzzing.graphs.values import finite_part

WINOGRAD_GROWTH = 6  # of its rounding error, over that which a direct sum is allowed
SUMS = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"),
    *("Add", "Sub", "Sum", "ReduceSum", "ReduceL1", "CumSum"),
}
"""Of whole numbers, these are exact in any order."""
MEANS = {"Mean", "ReduceMean", "AveragePool", "GlobalAveragePool", "ScatterND"}
_UNDERFLOW = 1e-31  # whose rounding is the least normal number


def _magnitudes(arrays):
    return [np.abs(finite_part(a)) if a.dtype.kind == "f" else a for a in arrays]


def _of_a_sum(attributes, reference, *arrays):
    return reference(*_magnitudes(arrays))[0]


def _of_a_long_sum(attributes, reference, x, *rest):
    """The reference may add one term after another."""
    sizes = _of_a_sum(attributes, reference, x, *rest)
    return sizes * max(1, (x.size / max(1, sizes.size) / 500) ** 0.5)


def _of_a_difference(attributes, reference, *arrays):
    return np.add(*_magnitudes(arrays))


def _of_gemm(attributes, reference, *arrays):
    left, right, addend = _magnitudes(arrays)
    alpha, beta = (np.float32(np.sign(attributes.get(name, 1))) for name in ("alpha", "beta"))
    return reference(left * alpha, right, np.asarray(addend * beta))[0]


def _of_batch_norm(attributes, reference, *arrays):
    x, scale, shift, mean, variance = _magnitudes(arrays)
    return reference(x, scale, shift, -mean, variance)[0]


def _of_interpolation(attributes, reference, x, *rest):
    """A coordinate is rounded, so any pixel nearby may have a small weight, or one of 0."""
    sizes = np.where(np.isfinite(x), np.abs(x), np.inf)
    for axis in range(2, x.ndim):
        padded = np.pad(sizes, [(3 * (n == axis),) * 2 for n in range(x.ndim)])
        sizes = sliding_window_view(padded, 7, axis).max(-1)
    return 4 * np.abs(reference(sizes, *rest)[0])


def _of_a_curve(attributes, reference, x, *rest):
    """Its formula adds 1 to something."""
    return 1


def _of_a_gate(attributes, reference, x):
    return np.maximum(np.abs(finite_part(x)), 1)


def _of_a_decay(attributes, reference, x):
    return _UNDERFLOW


RULES = {
    **dict.fromkeys(SUMS | MEANS, _of_a_sum),
    **dict.fromkeys(["ReduceSum", "ReduceL1", "ReduceMean", "GlobalAveragePool"], _of_a_long_sum),
    **dict.fromkeys(["Resize", "Upsample"], _of_interpolation),
    **dict.fromkeys(["Tanh", "Sigmoid", "Erf", "HardSigmoid", "Elu", "Selu"], _of_a_curve),
    **dict.fromkeys(["Softplus", "Sin", "Cos", "Log", "RNN", "GRU", "LSTM"], _of_a_curve),
    **dict.fromkeys(["LogSoftmax", "ReduceLogSumExp"], _of_a_curve),
    **dict.fromkeys(["Gelu", "HardSwish", "Mish"], _of_a_gate),
    **dict.fromkeys(["Exp", "Softmax"], _of_a_decay),
    "Sub": _of_a_difference,
    "Gemm": _of_gemm,
    "BatchNormalization": _of_batch_norm,
}


def of_a_winograd_layer(attributes, reference, *arrays):
    return WINOGRAD_GROWTH * _of_a_sum(attributes, reference, *arrays)
