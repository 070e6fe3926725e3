"""Compares a model's outputs with ONNX Runtime's or, failing that, with those of -O0."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from stepwell.pipelines.compilation import Settings, opened
from stepwell.pipelines.compiler import compile
from stepwell.pipelines.levels import PLAIN
from stepwell.pipelines.targets import attach_target, machine_for
from stepwell.runtime.errors import UsageError
from stepwell.runtime.memory import Array

# The largest error allowed, as a share of the largest expected magnitude, by element size.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_FAST_MATH_ALLOWANCE = 10
_TENSOR_CORE_TOLERANCE = 1e-2
_IR_VERSION = 10  # later versions add only types that Stepwell refuses, and ONNX Runtime lags them
_CHUNK = 1 << 22  # elements compared at once, so that a huge output needs no huge temporaries


@dataclass(frozen=True)
class Comparison:
    agrees: bool
    detail: str
    error: float | None = None
    """The largest difference, as a share of the largest expected magnitude. For floats only."""


def expected_outputs(
    source: onnx.ModelProto | Path,
    feeds: Mapping[str, Array],
    is_plain: bool,
    weights: Path | None = None,
) -> tuple[str, dict[str, Array]]:
    """Which referee was asked, and its outputs. `is_plain` says that -O0 is being checked."""
    if isinstance(source, Path):
        return "the same IR on the plain path", _run_plainly(source, feeds, weights)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return _ask_onnxruntime(_for_any_shape(source), feeds)
    except ImportError:
        why = "ONNX Runtime is not installed"
    except Exception as error:  # its errors have no common base
        why = f"ONNX Runtime refused the model: {str(error).strip().splitlines()[0]}"
    if is_plain:
        raise UsageError(f"-O0 has no referee ({why}). Check a higher level, against -O0.")
    shapes = {name: array.shape for name, array in feeds.items()}
    return f"Stepwell at -O0 ({why})", compile(source, opt_level=0, shapes=shapes).run(feeds)


def compare(got: Array, expected: Array, opt_level: int, precision: str = "fp32") -> Comparison:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return Comparison(False, f"expected {expected.dtype}{list(expected.shape)}")
    if expected.dtype.kind != "f":
        wrong = np.count_nonzero(got != expected)
        return Comparison(not wrong, f"{wrong} of {got.size} elements differ" if wrong else "equal")
    fast_math = opt_level >= 4
    error = _relative_error(got.reshape(-1), expected.reshape(-1), fast_math)
    if not math.isfinite(error):
        return Comparison(False, "NaN or infinity differs")
    limit = _TOLERANCES[got.itemsize] * (_FAST_MATH_ALLOWANCE if fast_math else 1)
    limit = limit if precision == "fp32" else _TENSOR_CORE_TOLERANCE
    return Comparison(error <= limit, f"error {error:.1e} (limit {limit:.0e})", error)


def _run_plainly(path: Path, feeds: Mapping[str, Array], weights: Path | None) -> dict[str, Array]:
    with opened(path, Settings(weights=weights)) as compilation:
        compilation.require_unscheduled("--check")
        attach_target(compilation.module, machine_for("cpu", 1))
        compilation.pipeline = PLAIN
        return compilation.build().run(feeds)


def _relative_error(got: Array, expected: Array, fast_math: bool) -> float:
    difference, magnitude = 0.0, 1e-30
    for start in range(0, got.size, _CHUNK):
        ours, theirs = (array[start : start + _CHUNK] for array in (got, expected))
        finite = np.isfinite(theirs)
        same_specials = fast_math or np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
        ours, theirs = ours[finite].astype(np.float64), theirs[finite]
        if not same_specials or not np.isfinite(ours).all():
            return math.inf
        difference = max(difference, float(np.abs(ours - theirs).max(initial=0)))
        magnitude = max(magnitude, float(np.abs(theirs).max(initial=0)))
    return difference / magnitude


def _ask_onnxruntime(
    source: onnx.ModelProto, feeds: Mapping[str, Array]
) -> tuple[str, dict[str, Array]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        source.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    native = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in feeds.items()}
    outputs = zip(session.get_outputs(), session.run(None, native), strict=True)
    return f"ONNX Runtime {onnxruntime.__version__}", {o.name: np.asarray(a) for o, a in outputs}


def _for_any_shape(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without declared shapes, which `--shape` may have overridden."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    model.ir_version = min(model.ir_version, _IR_VERSION)
    del model.graph.value_info[:]
    for value in *model.graph.input, *model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return model
