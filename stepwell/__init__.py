"""Stepwell compiles ONNX models to native code through MLIR."""

from typing import TYPE_CHECKING, Any

from stepwell.runtime.errors import (
    CompilerError,
    DeviceError,
    InputError,
    ModelError,
    StepwellError,
    TuningWarning,
    UnsupportedError,
    UsageError,
)
from stepwell.runtime.process.entries import import_native

if TYPE_CHECKING:
    from stepwell.passes.base import Pass, Upstream
    from stepwell.pipelines.compiler import emit, standard_pipeline
    from stepwell.pipelines.dynamic.specialized_model import RecompilationWarning
    from stepwell.pipelines.entry import compile
    from stepwell.pipelines.manager.instruments import DumpIR, PrintIR, TimePasses
    from stepwell.pipelines.manager.pipeline import Instrument, Pipeline, Step
    from stepwell.pipelines.ort_compat.session import InferenceSession, ModelMetadata, NodeArg
    from stepwell.pipelines.ort_compat.session_options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_all_providers,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from stepwell.pipelines.tuning.tuner import tune
    from stepwell.runtime.loading import load
    from stepwell.runtime.model import Model
    from stepwell.tools.quantize.quantizer import quantize

__version__ = "0.1.0"
__all__ = [
    "CompilerError",
    "DeviceError",
    "DumpIR",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "Instrument",
    "Model",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "Pass",
    "Pipeline",
    "PrintIR",
    "RecompilationWarning",
    "RunOptions",
    "SessionOptions",
    "Step",
    "StepwellError",
    "TimePasses",
    "TuningWarning",
    "UnsupportedError",
    "Upstream",
    "UsageError",
    "compile",
    "emit",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "load",
    "quantize",
    "set_default_logger_severity",
    "standard_pipeline",
    "tune",
]

# Importing MLIR takes half a second, so each name is loaded when it is first used.
_HOMES = {
    **dict.fromkeys(
        ["InferenceSession", "ModelMetadata", "NodeArg"], "pipelines.ort_compat.session"
    ),
    **dict.fromkeys(
        [
            "ExecutionMode",
            "ExecutionOrder",
            "GraphOptimizationLevel",
            "RunOptions",
            "SessionOptions",
            "get_all_providers",
            "get_available_providers",
            "get_device",
            "set_default_logger_severity",
        ],
        "pipelines.ort_compat.session_options",
    ),
    "RecompilationWarning": "pipelines.dynamic.specialized_model",
    **dict.fromkeys(["Pass", "Upstream"], "passes.base"),
    "compile": "pipelines.entry",
    **dict.fromkeys(["emit", "standard_pipeline"], "pipelines.compiler"),
    **dict.fromkeys(["DumpIR", "PrintIR", "TimePasses"], "pipelines.manager.instruments"),
    **dict.fromkeys(["Instrument", "Pipeline", "Step"], "pipelines.manager.pipeline"),
    "tune": "pipelines.tuning.tuner",
    "quantize": "tools.quantize.quantizer",
    "load": "runtime.loading",
    "Model": "runtime.model",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "converters"):
        return import_native(f"stepwell.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
    found = globals()[name] = getattr(import_native(f"stepwell.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "backend", "converters"})
