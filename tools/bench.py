"""Time a model."""

import argparse
import statistics
import time
from collections.abc import Callable

from stepwell.tools.options import add_input_arguments, add_model_arguments, add_seconds_argument
from stepwell.tools.report import counted, duration, print_report

_FEWEST_RUNS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser)
    add_seconds_argument(parser)


def execute(options: argparse.Namespace) -> int:
    from stepwell.tools.trial import start_trial, subject_to_run  # MLIR would slow `--help`

    trial = start_trial(subject_to_run(options))
    times = _time_repeatedly(lambda: trial.model.run(trial.feeds, trial.outputs), options.seconds)
    figures = {
        "median": statistics.median(times),
        "fastest": min(times),
        "p90": statistics.quantiles(times, n=10, method="inclusive")[-1],
    }
    fields = {**trial.fields, "runs": len(times)}
    fields |= {f"{name}_seconds": seconds for name, seconds in figures.items()}
    summary = ", ".join(f"{name} {duration(seconds)}" for name, seconds in figures.items())
    runs = f"{counted(len(times), 'run')} on {trial.model.processor}"
    print_report(options.json, fields, [*trial.lines, f"{summary} ({runs})"])
    return 0


def _time_repeatedly(run: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (started := time.perf_counter()) < deadline or len(times) < _FEWEST_RUNS:
        run()
        times.append(time.perf_counter() - started)
    return times
