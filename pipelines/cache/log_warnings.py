"""Warnings about a tuning log. They are noted, so that a model from the cache gives them too."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from stepwell.runtime.errors import TuningWarning

# Not `warnings.catch_warnings`, which would catch those of every thread.
_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)


def warn_of_records(message: str) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(message)
    warnings.warn(message, TuningWarning, stacklevel=2)


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    noted: list[str] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
