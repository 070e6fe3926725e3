"""The libraries that only tuning needs."""

import importlib
from typing import Any

from stepwell.runtime.errors import UsageError


def require(module: str, extra: str = "tune") -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise UsageError(
            f"tuning needs {module.partition('.')[0]}, which cannot be loaded ({error}). "
            f"Install Stepwell with its extra `{extra}`."
        ) from None
