"""The one stopwatch, and the one loop that repeats a measurement."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """The call's result, and its seconds."""
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def seconds_of(call: Callable[[], object]) -> float:
    return timed(call)[1]


def repeated(measure: Callable[[], T], seconds: float = 0, least: int = 3) -> Iterator[T]:
    """As many measurements as `seconds` allow, but never fewer than `least`."""
    count, deadline = 0, time.perf_counter() + seconds
    while count < least or time.perf_counter() < deadline:
        yield measure()
        count += 1
