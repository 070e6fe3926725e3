"""Frees a native resource only when nothing can use its owner any more."""

import weakref
from collections.abc import Callable

import numpy as np


def release_with(owner: object, release: Callable[..., object], *arguments: object) -> None:
    """Call `release` once `owner` is gone. Not at exit, when other threads may still use it.

    The garbage collector calls back a weak reference to `owner` before it runs the `__del__` of
    whatever holds `owner` in a cycle. It does not track arrays, so one outlasts all that.
    """
    token = vars(owner).setdefault("_lifetime", np.empty(0))
    weakref.finalize(token, release, *arguments).atexit = False
