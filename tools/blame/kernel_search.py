"""Steps through a compiled model, to find the kernel that goes wrong or makes the first NaN."""

import math
from dataclasses import dataclass

import numpy as np
from mlir import ir

from stepwell.pipelines.backends.registry import on_host
from stepwell.pipelines.backends.runner import Blocks, Runner
from stepwell.pipelines.backends.survey import Call, Operand, survey
from stepwell.pipelines.common.comparison import compare
from stepwell.pipelines.common.isolation import Breakdown, Report, isolated
from stepwell.pipelines.driver.compilation import opened
from stepwell.pipelines.driver.settings import Settings
from stepwell.pipelines.profiling.stepping import calls_with_memory
from stepwell.runtime.memory import Array
from stepwell.runtime.program import RANDOM_KEY
from stepwell.runtime.random_keys import RandomKeys
from stepwell.tools.blame.experiments import Case, Laboratory


@dataclass(frozen=True)
class Suspect:
    kernel: str
    nodes: tuple[str, ...]
    comes_from: str | None = None
    """For a NaN that the kernel only passes on: the input, or the weights."""


def named_kernel(laboratory: Laboratory, case: Case, name: str) -> Suspect | None:
    def experiment(_: Report) -> Suspect:
        with opened(case.model, laboratory.settings_for(case)) as compilation:
            compilation.plan()
            calls = survey(compilation.module) + survey(compilation.module, "prepare")
        return Suspect(name, next((call.nodes for call in calls if call.kernel == name), ()))

    found = isolated(experiment, laboratory.timeout)
    return None if isinstance(found, Breakdown) else found


def wrong_kernel(laboratory: Laboratory, case: Case) -> Suspect | None:
    """Each kernel runs beside its own plain lowering, on the same right operands.

    It is the first to differ or to crash, or else the one that differs most.
    """
    settings = laboratory.settings_for(case)

    def experiment(report: Report) -> Suspect | None:
        with opened(case.model, settings) as compilation:
            compilation.plan()
            module, largest, worst = compilation.module, 0.0, None
            real, plain = (
                compilation.backend.runner(module, compilation.pipeline),
                _plain_kernels(module),
            )
            for call, blocks in calls_with_memory(
                module, compilation.weights(), _keyed(laboratory, case)
            ):
                report(suspect := Suspect(call.kernel, call.nodes))
                if (error := _error_of(call, blocks, real, plain, settings)) == math.inf:
                    return suspect
                if error > largest:
                    largest, worst = error, suspect
        return worst

    found = isolated(experiment, laboratory.timeout)
    return found.place if isinstance(found, Breakdown) else found


def first_nan(laboratory: Laboratory, case: Case) -> Suspect | None:
    def experiment(_: Report) -> Suspect | None:
        with opened(case.model, laboratory.settings_for(case)) as compilation:
            compilation.plan()
            kernels = compilation.backend.runner(compilation.module, compilation.pipeline)
            for call, blocks in calls_with_memory(
                compilation.module, compilation.weights(), _keyed(laboratory, case)
            ):
                kernels.run(call, blocks)
                if any(each.is_written and _has_nan(each, blocks) for each in call.operands):
                    read = (
                        o.home for o in call.operands if not o.is_written and _has_nan(o, blocks)
                    )
                    return Suspect(call.kernel, call.nodes, next(read, None))
        return None

    found = isolated(experiment, laboratory.timeout)
    return None if isinstance(found, Breakdown) else found


def _keyed(laboratory: Laboratory, case: Case) -> dict[str, Array]:
    """The feeds of a model's first call."""
    return case.feeds | {RANDOM_KEY.name: RandomKeys(laboratory.settings.seed).take()}


def _plain_kernels(module: ir.Module) -> Runner:
    host = on_host(copy := ir.Module.parse(str(module)))
    return host.runner(copy, host.standard_pipeline(0))


def _error_of(call: Call, blocks: Blocks, real: Runner, plain: Runner, settings: Settings) -> float:
    """Infinite beyond the tolerance. The plain results are the ones that stay in memory."""
    written = [each for each in call.operands if each.is_written]
    spans = [blocks[each.block][each.offset :][: each.size] for each in written]
    before = [span.copy() for span in spans]
    real.run(call, blocks)
    got = _contents(written, blocks)
    for span, content in zip(spans, before, strict=True):
        span[:] = content
    plain.run(call, blocks)
    pairs = zip(got, _contents(written, blocks), strict=True)
    found = [compare(ours, right, settings.opt_level, settings.precision) for ours, right in pairs]
    return max(((each.error or 0) if each.agrees else math.inf for each in found), default=0)


def _contents(operands: list[Operand], blocks: Blocks) -> list[Array]:
    return [each.elements(blocks[each.block]) for each in operands]


def _has_nan(operand: Operand, blocks: Blocks) -> bool:
    return operand.dtype.kind == "f" and bool(
        np.isnan(operand.elements(blocks[operand.block])).any()
    )
