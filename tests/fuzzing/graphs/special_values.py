"""References for NaN and infinities, where ONNX Runtime's kernels do not follow the formula."""

import numpy as np

from fuzzing.graphs.values import require

# ONNX leaves a NaN open here, and the manual says that it passes through. Each has the value
# that the operator would pick over 0.
_EXTREMA = {
    **dict.fromkeys(["Max", "MaxPool", "GlobalMaxPool", "ReduceMax", "ScatterND"], 1),
    **dict.fromkeys(["Min", "ReduceMin"], -1),
}
# Their results for NaN, infinities or huge numbers depend on the order of their steps.
_OF_TAME_OPERANDS = {"ReduceProd", "RNN", "GRU", "LSTM", "LRN", "LpPool"}
# Nothing defines where these rank a NaN, or which integer it is.
_OF_NUMBERS = {"ArgMax", "ArgMin", "TopK", "QuantizeLinear"}


def require_defined(node, operands):
    floats = [each for each in operands if each.dtype.kind == "f"]
    if node.op_type in _OF_TAME_OPERANDS:
        require(all(each.is_tame for each in floats))
    elif node.op_type in _OF_NUMBERS:
        require(not any(np.isnan(each.array).any() for each in floats))
    elif node.op_type in ("Conv", "ConvTranspose"):  # padding may be zeros, or left out
        require(operands[1].is_finite)
    elif node.op_type == "MaxPool" and len(node.output) > 1:
        require(operands[0].is_finite)


def with_special_values(node, reference):
    if node.op_type not in _EXTREMA or len(node.output) > 1:
        return reference

    def marked(arrays, mark):
        return reference(*(mark(a).astype(a.dtype) if a.dtype.kind == "f" else a for a in arrays))[
            0
        ]

    def run(*arrays):
        if all(np.isfinite(each).all() for each in arrays):
            return reference(*arrays)
        winner = _EXTREMA[node.op_type]
        result = marked(arrays, lambda a: np.where(np.isnan(a), 0, a))
        if node.op_type.endswith("Pool"):  # which starts from the least finite number
            result = np.where(marked(arrays, lambda a: a != -np.inf), result, -np.inf)
        has_nan = marked(arrays, lambda a: winner * np.isnan(a)) * winner > 0
        return [np.where(has_nan, np.nan, result).astype(result.dtype)]

    return run
