"""What `run` and `bench` both begin with: the model compiled or loaded, fed and run once."""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwell.pipelines.compiler import compile_with
from stepwell.pipelines.open_model import OpenModel
from stepwell.pipelines.targets import require_runnable
from stepwell.runtime.bundle import is_bundle
from stepwell.runtime.loading import load
from stepwell.runtime.memory import Array
from stepwell.runtime.model import Model
from stepwell.tools.report import duration, printable
from stepwell.tools.subject import (
    Feeds,
    Subject,
    read_bundle_subject,
    read_subject,
    supplied_weights,
)


@dataclass(frozen=True)
class Trial:
    model: Model
    feeds: Feeds
    random_inputs: list[str]
    outputs: dict[str, Array]
    is_loaded: bool
    ready_seconds: float
    run_seconds: float

    def time_another_run(self) -> float:
        """Into the same output arrays."""
        started = time.perf_counter()
        self.model.run(self.feeds, self.outputs)
        return time.perf_counter() - started

    @property
    def fields(self) -> dict[str, Any]:
        """How a JSON report begins."""
        return {
            "random_inputs": self.random_inputs,
            "load_seconds" if self.is_loaded else "compile_seconds": self.ready_seconds,
            "threads": self.model.threads,
        }

    @property
    def lines(self) -> list[str]:
        """How a report for people begins."""
        ready = f"{'loaded' if self.is_loaded else 'compiled'} in {duration(self.ready_seconds)}"
        drawn = f"random inputs: {', '.join(map(printable, self.random_inputs))}"
        return [drawn, ready] if self.random_inputs else [ready]


def subject_to_run(options: argparse.Namespace, destination: Path | None = None) -> Subject:
    if is_bundle(options.model):
        return read_bundle_subject(options, destination)
    return read_subject(options, destination, defaults=True)


def start_trial(subject: Subject) -> Trial:
    source, settings, started = subject.source, subject.settings, time.perf_counter()
    if is_loaded := isinstance(source, Path) and is_bundle(source):
        model = load(
            str(source), supplied_weights(settings), threads=settings.threads, seed=settings.seed
        )
    else:
        require_runnable(settings.described())
        model = compile_with(source, settings)
        overridden = subject.given.keys() - {spec.name for spec in model.inputs}
        if isinstance(model, OpenModel) or overridden:  # the first run compiles
            subject.with_feeds(model.run)
    ready_seconds = time.perf_counter() - started

    def timed_run(feeds: Feeds) -> tuple[dict[str, Array], float]:
        model.reseed(model.seed)  # this is the call that counts as the first
        started = time.perf_counter()
        return model.run(feeds), time.perf_counter() - started

    feeds, (outputs, run_seconds) = subject.with_feeds(timed_run)
    random_inputs = [spec.name for spec in subject.missing]
    return Trial(model, feeds, random_inputs, outputs, is_loaded, ready_seconds, run_seconds)
