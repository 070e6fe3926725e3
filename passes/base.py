"""What a pass is, and how a list of them runs."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir
from mlir.passmanager import PassManager

from stepwell.runtime.errors import CompilerError, StepwellError


@dataclass(frozen=True)
class Pass(ABC):
    """A rewrite of a module. Its fields are its options, and it prints as MLIR pipeline text."""

    name: ClassVar[str]

    @abstractmethod
    def apply(self, module: ir.Module) -> None: ...

    def __str__(self) -> str:
        options = [
            f"{field.name.replace('_', '-')}={str(getattr(self, field.name)).lower()}"
            for field in dataclasses.fields(self)
            if field.repr
        ]
        return f"{self.name}{{{' '.join(options)}}}" if options else self.name


@dataclass(frozen=True)
class Upstream(Pass):
    """MLIR's own passes, as pipeline text."""

    name: ClassVar[str] = "upstream"
    text: str

    def apply(self, module: ir.Module) -> None:
        manager = PassManager.parse(f"builtin.module({self.text})")
        manager.enable_verifier(False)  # `run_passes` verifies once, after the last of them
        manager.run(module.operation)

    def __str__(self) -> str:
        return self.text


def run_passes(passes: Iterable[Pass], module: ir.Module) -> None:
    """Apply each pass and verify what it leaves, since invalid IR can abort the next one."""
    for each in passes:
        try:
            each.apply(module)
            module.operation.verify()
        except StepwellError:
            raise
        except Exception as error:
            raise CompilerError(f"pass {each} failed: {type(error).__name__}: {error}") from error
