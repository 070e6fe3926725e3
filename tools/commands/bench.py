"""Time a model."""

import argparse
import statistics

from stepwell.runtime.process.timing import repeated
from stepwell.tools.common.options import (
    add_input_arguments,
    add_model_arguments,
    add_seconds_argument,
)
from stepwell.tools.common.report import counted, duration, print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser)
    add_seconds_argument(parser)


def execute(options: argparse.Namespace) -> int:
    from stepwell.tools.common.trial import start_trial, subject_to_run  # MLIR would slow `--help`

    trial = start_trial(subject_to_run(options))
    times = list(repeated(trial.time_another_run, options.seconds))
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
