"""Stepwell compiles ONNX models to native code through MLIR."""

import importlib
from typing import TYPE_CHECKING, Any

from stepwell.runtime.errors import (
    CompilerError,
    DeviceError,
    InputError,
    ModelError,
    StepwellError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from stepwell.pipelines.compiler import compile, emit
    from stepwell.runtime.loading import load
    from stepwell.runtime.model import Model

__version__ = "0.1.0"
__all__ = [
    "CompilerError",
    "DeviceError",
    "InputError",
    "Model",
    "ModelError",
    "StepwellError",
    "UnsupportedError",
    "UsageError",
    "compile",
    "emit",
    "load",
]

# Importing MLIR takes half a second, so each name is loaded when it is first used.
_HOMES = {"compile": "pipelines.compiler", "emit": "pipelines.compiler", "load": "runtime.loading", "Model": "runtime.model"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stepwell.{_HOMES[name]}"), name)
