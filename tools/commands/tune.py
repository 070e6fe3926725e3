"""Search for faster kernels, and record them in a log that `--records` then applies."""

import argparse
import dataclasses
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stepwell.tools.common.files import require_writable
from stepwell.tools.common.options import add_model_arguments, positive_number, whole_number
from stepwell.tools.common.report import (
    counted,
    duration,
    node_list,
    print_report,
    printable,
    table,
)

if TYPE_CHECKING:
    from stepwell.pipelines.tuning.report import TaskReport, TuningReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("tuning").add_argument
    add("--budget", type=positive_number, metavar="SECONDS", help="default: 300")
    add("--list-tasks", action="store_true", help="show the kernels and their shares, and stop")
    add("--only", action="append", metavar="NAME", help="an ONNX node or a kernel; may be repeated")
    add("--trials", type=whole_number, metavar="N", help="the most for each task")
    add("--plot", type=Path, metavar="FILE.png", help="default: the log's name, with .png")
    add("--cluster", dest="executor", metavar="ADDRESS", help="measure on this Dask scheduler")
    add("--workers", type=whole_number, metavar="N", help="trials at once (default: up to 4)")
    add("--strategy", choices=["evolution", "random"], help="default: evolution")
    add("--seed", type=whole_number, help="of the search (default: 0)")
    add("--repeat-seconds", type=positive_number, metavar="SECONDS", help="default: 0.04 a trial")
    add("--timeout", type=positive_number, metavar="SECONDS", help="for one call (default: 30)")


def execute(options: argparse.Namespace) -> int:
    from stepwell.pipelines.tuning.tuner import Options, tune_with  # MLIR would slow `--help`
    from stepwell.tools.commands.latency_plot import require_plottable, write_plot
    from stepwell.tools.common.call_sizes import CallSizes
    from stepwell.tools.common.settings import settings_from

    given = {each.name: getattr(options, each.name) for each in dataclasses.fields(Options)}
    tuning = Options(**{name: value for name, value in given.items() if value is not None})
    log = Path(tuning.records)
    plot = options.plot or Path(f"{log}.png")
    if not options.list_tasks:
        # The log is read only to be extended, so here it counts as an output.
        require_writable(argparse.Namespace(**vars(options) | {"records": None}), [log, plot])
        require_plottable(plot)
    settings = dataclasses.replace(settings_from(options), records=None)
    try:
        report = tune_with(options.model, settings, tuning, only_list=options.list_tasks)
    except KeyboardInterrupt:
        print(f"stopped. Finished trials are in {log}; run again to resume.", file=sys.stderr)
        raise
    if not any(task.is_tunable for task in report.kernels):
        lines = ["the model has nothing to tune at this level and for this target."]
    elif options.list_tasks:
        lines = _task_list(report)
    else:
        write_plot(plot, report)
        flags = [
            f"--records {log}",
            *(f"--typical {shlex.quote(each)}" for each in options.typical),
        ]
        lines = [*_closing_table(report), f"wrote {plot}. Compile with {' '.join(flags)}."]
    print_report(
        options.json, dataclasses.asdict(report), [*CallSizes({}, report.typical).lines, *lines]
    )
    return 0


def _task_list(report: "TuningReport") -> list[str]:
    total = sum(task.calls * task.default_seconds for task in report.kernels) or 1
    rows = [
        [
            task.name + " (fixed)" * (not task.is_tunable),
            str(task.calls),
            duration(task.default_seconds),
            f"{task.calls * task.default_seconds / total:.1%}",
            node_list(task.nodes),
        ]
        for task in report.kernels
    ]
    heading = ["task", "calls", "time", "share", "ONNX nodes"]
    return [*table([heading, *rows], right_aligned={1, 2, 3}), *_problems(report.kernels)]


def _closing_table(report: "TuningReport") -> list[str]:
    tasks = [task for task in (*report.layers, *report.kernels) if task.is_tunable]
    rows = [
        [
            task.name,
            str(task.calls),
            duration(task.default_seconds),
            duration(task.tuned_seconds),
            f"{task.default_seconds / task.tuned_seconds:.2f}x" if task.choice else "default",
            str(task.trials),
            ", ".join(f"{count} {fault}" for fault, count in task.faults.items()),
            node_list(task.nodes),
        ]
        for task in tasks
        if task.default_seconds
    ]
    heading = ["task", "calls", "before", "after", "gain", "trials", "faults", "ONNX nodes"]
    before, after = report.default_seconds, report.tuned_seconds
    return [
        *table([heading, *rows], right_aligned={1, 2, 3, 4, 5}),
        *_problems(tasks),
        f"kernels in all: {duration(before)} before, {duration(after)} after "
        f"({counted(report.trials, 'trial')} in {report.history[-1][0]:.0f} s)",
    ]


def _problems(tasks: Sequence["TaskReport"]) -> list[str]:
    return [f"{t.name} was not measured: {printable(t.problem)}" for t in tasks if t.problem]
