"""`tune`: first each layer's algorithm, then the schedules of the kernels that those leave."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

from mlir import ir

from stepwell.dialects.builtin import new_context
from stepwell.dialects.ir import func
from stepwell.dialects.ir.size_rules import SizeRules, Sizes
from stepwell.dialects.ir.sizes import Requirement
from stepwell.dialects.onnx.loading.dimensions import Typical
from stepwell.dialects.onnx.loading.models import Source
from stepwell.dialects.onnx.loading.signature import Shapes
from stepwell.pipelines.backends.runner import Footprint
from stepwell.pipelines.common.progress import countdown
from stepwell.pipelines.driver.compilation import import_for
from stepwell.pipelines.driver.settings import Settings
from stepwell.pipelines.driver.sources import model_files
from stepwell.pipelines.driver.stages import print_module
from stepwell.pipelines.manager import saved_ir
from stepwell.pipelines.manager.scripts import PipelineChoice
from stepwell.pipelines.records.applying import with_records
from stepwell.pipelines.records.log import LogPath, LogWriter, Record, Scope, read_records
from stepwell.pipelines.tuning.evolution import STRATEGIES
from stepwell.pipelines.tuning.measuring import Measurer, opened_measurer
from stepwell.pipelines.tuning.report import TaskReport, TuningReport
from stepwell.pipelines.tuning.search import Search
from stepwell.pipelines.tuning.tasks import Task, kernel_tasks, layer_tasks, total_seconds
from stepwell.pipelines.tuning.trials import Conditions, Site
from stepwell.runtime.errors import TuningWarning, UsageError
from stepwell.runtime.files.writing import require_apart
from stepwell.runtime.process.entries import enters_compiler

_LAYERS_SHARE = 0.35  # of the budget, at most


@dataclass(frozen=True)
class Options:
    """The arguments of `tune` that `compile` does not have."""

    budget: float = 300
    records: LogPath = "tuning.jsonl"
    only: Sequence[str] = ()
    trials: int | None = None
    executor: Executor | str | None = None
    workers: int | None = None
    strategy: str = "evolution"
    seed: int = 0
    repeat_seconds: float = 0.04
    timeout: float = 30

    def __post_init__(self) -> None:
        for name in "budget", "repeat_seconds", "timeout", "trials", "workers":
            value, is_count = getattr(self, name), name in ("trials", "workers")
            fits = isinstance(value, int if is_count else int | float) and 0 < value < math.inf
            if not fits and not (is_count and value is None):
                raise UsageError(
                    f"{name} must be a {'whole ' * is_count}number above 0, not {value!r}."
                )
        if self.strategy not in STRATEGIES:
            raise UsageError(f"there is no strategy {self.strategy!r}. Choose evolution or random.")
        if not isinstance(self.records, str | os.PathLike):
            raise UsageError(f"records must be the path of a tuning log, not {self.records!r}.")


def tune(
    source: Source,
    budget: float = Options.budget,
    records: LogPath = Options.records,
    target: str = "cpu",
    opt_level: int = 3,
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    *,
    only: str | Sequence[str] = (),
    trials: int | None = None,
    executor: Executor | str | None = None,
    workers: int | None = None,
    strategy: str = Options.strategy,
    seed: int = 0,
    repeat_seconds: float = Options.repeat_seconds,
    timeout: float = Options.timeout,
    pipeline: PipelineChoice = None,
    device: int = 0,
    typical: Typical | None = None,
    refittable: bool = False,
) -> TuningReport:
    """Search for faster kernels for `budget` seconds, and append what is found to `records`.

    `only` names the ONNX nodes or kernels to tune, and `trials` limits each task's trials.
    `executor` is a `concurrent.futures.Executor` or the address of a Dask scheduler, and `workers`
    is how many trials run at once. A candidate is timed for at least `repeat_seconds`, and is
    taken to have hung if compiling it, or one call, lasts `timeout` seconds. Open dimensions are
    measured at their `typical` sizes, which `compile` must then be given too.
    """
    names = [only] if isinstance(only, str) else only
    settings = Settings(target, opt_level, shapes, threads, precision, pipeline, device=device)
    return tune_with(
        source,
        replace(settings, typical=typical, refittable=refittable),
        Options(
            budget,
            records,
            names,
            trials,
            executor,
            workers,
            strategy,
            seed,
            repeat_seconds,
            timeout,
        ),
    )


@enters_compiler
def tune_with(
    source: Source, settings: Settings, options: Options, only_list: bool = False
) -> TuningReport:
    """`only_list` times the defaults, and neither searches nor writes."""
    started = time.monotonic()
    if saved_ir.is_saved_ir(source):
        raise UsageError("tuning cannot start from saved IR. Give the ONNX model.")
    require_apart([Path(options.records)], model_files(source))
    with new_context(), opened_measurer(options.executor, options.workers) as measurer:
        run = _Run(source, settings, options, measurer, started)
        if not only_list:
            with countdown(options.budget, started) as show:
                run.tune(show)
        return run.report()


class _Run:
    def __init__(
        self,
        source: Source,
        settings: Settings,
        options: Options,
        measurer: Measurer,
        started: float,
    ) -> None:
        self._options, self._started = options, started
        site = Site(settings.target, settings.threads, settings.precision, settings.device)
        backend = measurer.describe(site)
        self._scope = Scope.of(backend)
        resumes = os.path.lexists(options.records)
        self._records = read_records(options.records, self._scope) if resumes else []
        self._pipeline = replace(settings.pipeline_for(backend), instruments=())
        dimensions, compacts = settings.dimensions(backend), settings.compacts(backend)
        imported, _ = import_for(backend.target, source, settings.shapes, dimensions, compacts)
        self._imported, self._typical = (
            print_module(imported, located=True),
            _typical_sizes(imported),
        )
        self._modules: list[ir.Module] = []  # the tasks' spaces look into these
        self._layers = self._with_history(layer_tasks(self._module(), self._pipeline))
        self._kernels = self._kernel_tasks([])
        self._require_known(options.only)
        main = func.functions(self._modules[-1])[func.MAIN]
        blob, *arrays = map(func.typical_bytes, main.arguments, main.argument_roles)
        footprint = Footprint(blob, sum(arrays))
        conditions = Conditions(
            site,
            self._scope,
            settings.opt_level,
            footprint,
            options.repeat_seconds,
            options.timeout,
        )
        strategy = STRATEGIES[options.strategy](options.seed)
        self._search = Search(measurer, conditions, strategy, options.trials, self._records.append)
        self._search.time_defaults(self._kernels)
        if self._kernels and all(task.problem for task in self._kernels):
            raise UsageError(f"no kernel could be measured: {self._kernels[0].problem}")
        self._default_seconds = total_seconds(self._kernels) + _saved(self._layers)
        self._history = [(self._elapsed, self._latency)]
        self._trials = 0

    def tune(self, show: Callable[[str], None]) -> None:
        if not self._chosen(self._layers + self._kernels):
            return
        log = LogWriter(self._options.records, self._scope)

        def on_record(record: Record) -> None:
            log.append(replace(record, typical=self._typical))
            self._records.append(record)
            self._trials += record.status not in ("kept", "dropped")
            if record.status == "kept":
                self._history.append((self._elapsed, self._latency))
            change = self._latency / self._default_seconds - 1
            show(f"{change:+.1%}, {self._trials} trials, {record.task}")

        search = replace(self._search, on_record=on_record)
        deadline = self._started + self._options.budget
        early = deadline - (self._options.budget - self._elapsed) * (1 - _LAYERS_SHARE)
        search.time_defaults(self._heaviest_layers_first(), early)
        search.improve(self._chosen(self._layers), early)
        if any(task.trials and task.best for task in self._layers):
            self._kernels = self._kernel_tasks(self._kernels)
            search.time_defaults(self._kernels)
        search.improve(self._chosen(self._kernels), deadline)
        self._history.append((self._elapsed, self._latency))

    def report(self) -> TuningReport:
        def reports(tasks: Iterable[Task]) -> tuple[TaskReport, ...]:
            return tuple(map(TaskReport.of, sorted(tasks, key=lambda t: -total_seconds([t]))))

        return TuningReport(
            layers=reports(task for task in self._layers if task.default_seconds or task.problem),
            kernels=reports(self._kernels),
            default_seconds=self._default_seconds,
            tuned_seconds=self._latency,
            trials=self._trials,
            history=tuple(self._history),
            typical=self._typical,
        )

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def _latency(self) -> float:
        return self._default_seconds - _saved(self._layers + self._kernels)

    def _module(self) -> ir.Module:
        self._modules.append(ir.Module.parse(self._imported))
        return self._modules[-1]

    def _kernel_tasks(self, known: Sequence[Task]) -> list[Task]:
        """Those that the best algorithms so far lead to."""
        layers = {task.name for task in self._layers}
        pipeline = with_records(self._pipeline, (r for r in self._records if r.task in layers))
        by_name = {task.name: task for task in known}
        tasks = self._with_history(kernel_tasks(self._module(), pipeline))
        return [by_name.get(task.name, task) for task in tasks]

    def _with_history(self, found: Iterable[Task]) -> list[Task]:
        tasks, refused = {task.name: task for task in found}, 0
        for record in self._records:
            if task := tasks.get(record.task):
                is_legal = bool(task.space and task.space.checked(record.choice))
                task.records += [record] * is_legal
                refused += not is_legal
        if refused:
            warnings.warn(
                f"refused {refused} records with illegal choices.", TuningWarning, stacklevel=1
            )
        return list(tasks.values())

    def _chosen(self, tasks: Iterable[Task]) -> list[Task]:
        only = self._options.only
        return [t for t in tasks if t.space and (not only or any(map(t.is_named, only)))]

    def _heaviest_layers_first(self) -> list[Task]:
        def weight(layer: Task) -> float:
            return total_seconds([k for k in self._kernels if any(map(k.is_named, layer.nodes))])

        return sorted(self._chosen(self._layers), key=weight, reverse=True)

    def _require_known(self, names: Iterable[str]) -> None:
        for name in names:
            if not any(task.is_named(name) for task in self._layers + self._kernels):
                raise UsageError(
                    f"no kernel of the model is named {name!r} or computes such a node. "
                    "`stepwell tune --list-tasks` shows them."
                )


def _typical_sizes(imported: ir.Module) -> Sizes:
    """Of the inputs' open dimensions, which the model must be able to take."""
    main = func.functions(imported)[func.MAIN]
    rules, unconditional = SizeRules.of(main), set(map(Requirement.of, main.operations))
    sizes = {each.name: each.typical for each in rules.inputs}
    if unmet := [each for each in rules.unmet(rules.derived(sizes)) if each in unconditional]:
        raise UsageError(
            f"{unmet[0].fault}, at the typical sizes {sizes}. "
            "Give others, with typical= or --typical."
        )
    return sizes


def _saved(tasks: Iterable[Task]) -> float:
    return math.fsum(task.saved_seconds for task in tasks)
