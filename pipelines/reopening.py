"""A bundle's planned IR, from which it is profiled and refitted with no kernel compiled again."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mlir import ir

from stepwell.dialects.builtin import new_context
from stepwell.pipelines.compilation import Compilation
from stepwell.pipelines.levels import PLAIN
from stepwell.pipelines.objects import build_entry_points
from stepwell.pipelines.saved_ir import parse_module
from stepwell.runtime.bundle import Bundle
from stepwell.runtime.cpu.bundle import read_cpu_program, renamed
from stepwell.runtime.errors import UsageError
from stepwell.runtime.loading import model_of
from stepwell.runtime.model import Model
from stepwell.runtime.program import Program
from stepwell.runtime.weights_file import read_raw_weights


@dataclass(kw_only=True)
class Reopened(Compilation):
    """Its kernels and weights are the bundle's. Only the entry points meet its pipeline."""

    bundle: Bundle
    given: Mapping[str, Any]
    threads: int | None

    def build(self) -> Model:
        return model_of(self.bundle, self.given, self.device, self.threads)

    def cpu_program(self) -> Program:
        program = renamed(read_cpu_program(self.bundle), prefix="")
        entry_points = build_entry_points(self.module, self.pipeline)
        return replace(program, objects=(*program.objects[:-1], entry_points))

    def cpu_model(self, program: Program) -> Model:
        return model_of(self.bundle, self.given, threads=self.threads, program=program)

    @property
    def plain_kernels(self) -> set[str]:
        return set(self.bundle.fields.get("cpu", {}).get("plain_kernels", ()))


@contextlib.contextmanager
def reopened(bundle: Bundle, given: Mapping[str, Any], threads: int | None) -> Iterator[Reopened]:
    with new_context():
        yield Reopened(
            planned_module(bundle),
            replace(PLAIN, outline=(), plan=()),
            lambda: read_raw_weights(bundle, given),
            bundle=bundle,
            given=given,
            threads=threads,
        )


def planned_module(bundle: Bundle) -> ir.Module:
    """In the current context."""
    if not bundle.origin.planned:
        raise UsageError(
            f"{bundle.folder} does not hold the IR of its kernels, which this needs. "
            "Compile it again from the ONNX model."
        )
    return parse_module(bundle.origin.planned.encode(), f"the IR of {bundle.folder}")
