"""What `run` and `bench` both begin with: the model compiled, fed and run once."""

import time
from dataclasses import dataclass
from typing import Any

from stepwell.pipelines.compilation import opened
from stepwell.runtime.memory import Array
from stepwell.runtime.model import Model
from stepwell.tools.report import duration, printable
from stepwell.tools.subject import Feeds, Subject


@dataclass(frozen=True)
class Trial:
    model: Model
    feeds: Feeds
    random_inputs: list[str]
    outputs: dict[str, Array]
    compile_seconds: float
    run_seconds: float

    @property
    def fields(self) -> dict[str, Any]:
        """How a JSON report begins."""
        return {
            "random_inputs": self.random_inputs,
            "compile_seconds": self.compile_seconds,
            "threads": self.model.threads,
        }

    @property
    def lines(self) -> list[str]:
        """How a report for people begins."""
        compiled = f"compiled in {duration(self.compile_seconds)}"
        drawn = f"random inputs: {', '.join(map(printable, self.random_inputs))}"
        return [drawn, compiled] if self.random_inputs else [compiled]


def start_trial(subject: Subject) -> Trial:
    started = time.perf_counter()
    with opened(subject.source, subject.settings) as compilation:
        model = compilation.build()
    compile_seconds = time.perf_counter() - started

    def timed_run(feeds: Feeds) -> tuple[dict[str, Array], float]:
        started = time.perf_counter()
        return model.run(feeds), time.perf_counter() - started

    feeds, (outputs, run_seconds) = subject.with_feeds(timed_run)
    random_inputs = [spec.name for spec in subject.missing]
    return Trial(model, feeds, random_inputs, outputs, compile_seconds, run_seconds)
