"""What every way into the compiler needs, from whichever thread it is taken."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

from stepwell.runtime.process.exits import exit_deferred
from stepwell.runtime.process.stacks import with_ample_stack

P = ParamSpec("P")
T = TypeVar("T")


def enters_compiler(function: Callable[P, T]) -> Callable[P, T]:
    """It has an ample stack, and Python's exit stops it in good order."""
    return with_ample_stack(exit_deferred()(function))


@with_ample_stack
@exit_deferred(may_stop=False)
def import_native(name: str) -> ModuleType:
    """For a module that loads MLIR, which takes over 128 KiB of stack."""
    return importlib.import_module(name)
