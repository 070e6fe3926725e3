"""Compiles a model with all of a pipeline, or only its first passes, and judges the result."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx

from stepwell.dialects.ir import func
from stepwell.dialects.onnx.loading.dimensions import Typical
from stepwell.dialects.onnx.loading.signature import Shapes
from stepwell.pipelines.backends.registry import on_host
from stepwell.pipelines.common.comparison import compare
from stepwell.pipelines.common.isolation import Breakdown, Report, isolated
from stepwell.pipelines.compiler import one_program
from stepwell.pipelines.driver.compilation import Compilation, opened
from stepwell.pipelines.driver.settings import Settings
from stepwell.pipelines.manager.pipeline import GRAPH_PHASES, Instrument, Step
from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array
from stepwell.runtime.sizes import UnmetAssumptionError
from stepwell.tools.common.reference import permitted_precision
from stepwell.tools.common.rounding import has_roundings, review_roundings

IMPORTING, RUNNING = "importing", "running"


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: dict[str, Array]
    expected: dict[str, Array]
    shapes: Shapes | None = None
    typical: Typical | None = None


@dataclass(frozen=True)
class InPass:
    name: str
    kernel: str | None


@dataclass(frozen=True)
class Laboratory:
    settings: Settings
    timeout: float

    def failure(
        self, case: Case, passes: int | None = None, traced: bool = False
    ) -> Breakdown | None:
        """How the case fails, if it does. After the first `passes`, the plain path takes over.

        The failure's place is IMPORTING, RUNNING, or, if `traced`, an `InPass`.
        """

        def run(source: onnx.ModelProto, report: Report) -> dict[str, Array]:
            report(IMPORTING)
            start = one_program if passes is None else opened
            with start(source, self.settings_for(case)) as compilation:
                report(None)
                if passes is not None:
                    _finish_plainly(compilation, passes)
                if traced:
                    compilation.pipeline = compilation.pipeline.instrumented(_Trace(report))
                model = compilation.build()
            report(RUNNING)
            return model.run(case.feeds)

        def experiment(report: Report) -> Breakdown | None:
            try:
                outputs = run(case.model, report)
            except UnmetAssumptionError:
                raise
            except InputError as error:  # which the reference did not meet
                return Breakdown(str(error), RUNNING)
            difference = self._difference(case, outputs, case.expected)
            if difference is None or not has_roundings(case.model):
                return difference
            review = review_roundings(
                case.model,
                case.feeds,
                lambda source: run(source, report),
                self.settings.opt_level,
                self.settings.precision,
                seed=self.settings.seed,
            )
            if not review.roundings.agrees:
                return Breakdown(review.roundings.detail, RUNNING)
            return self._difference(case, outputs, review.expected)

        return isolated(experiment, self.timeout)

    def settings_for(self, case: Case) -> Settings:
        return replace(self.settings, shapes=case.shapes, typical=case.typical)

    def steps(self) -> list[tuple[str, str, bool]]:
        """The phase and the name of each pass, and whether it is Stepwell's own."""

        def listed(_: Report) -> list[tuple[str, str, bool]]:
            steps = self.settings.pipeline_for(self.settings.backend()).steps
            return [(phase, each.label, each.is_built_in()) for phase, each in steps]

        found = isolated(listed, self.timeout)  # asking for a GPU here would spoil every fork
        return [] if isinstance(found, Breakdown) else found

    def _difference(
        self, case: Case, outputs: dict[str, Array], expected: dict[str, Array]
    ) -> Breakdown | None:
        precision = permitted_precision(case.model, self.settings.precision)
        for name, array in expected.items():
            found = compare(outputs[name], array, self.settings.opt_level, precision)
            if not found.agrees:
                return Breakdown(f"output {name!r} differs: {found.detail}", RUNNING)
        return None


class _Trace(Instrument):
    def __init__(self, report: Report) -> None:
        self._report = report

    def before(self, step: Step) -> None:
        self._report(InPass(step.name, step.kernel))

    def after(self, step: Step) -> None:
        self._report(None)


def _finish_plainly(compilation: Compilation, count: int) -> None:
    """Run the first passes as they are, so that fusion stays as it was, and -O0's for the rest."""
    module, whole = compilation.module, compilation.pipeline
    head = whole.with_steps(whole.steps[:count])
    head.run(module, *GRAPH_PHASES)
    plain = compilation.backend.finish_plainly(head.schedule)
    if plain is None:
        users = [each for each in head.schedule if not each.is_built_in()]
        plain = on_host(module).finish_plainly(users)
        assert plain is not None
    compilation.pipeline = plain.without("outline") if func.is_planned(module) else plain
