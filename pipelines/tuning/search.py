"""The loop of tuning: propose, measure, record, and measure each apparent winner again."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stepwell.pipelines.records.log import Record
from stepwell.pipelines.tuning.evolution import Strategy
from stepwell.pipelines.tuning.measuring import Measurer, Request
from stepwell.pipelines.tuning.scheduler import by_promise
from stepwell.pipelines.tuning.tasks import Task
from stepwell.pipelines.tuning.trials import Conditions
from stepwell.pipelines.tuning.turns import LEAST_GAIN

_BATCH = 6  # trials of one task in a round


@dataclass(frozen=True)
class Search:
    measurer: Measurer
    conditions: Conditions
    strategy: Strategy
    most_trials: int | None
    """For each task, in this run."""
    on_record: Callable[[Record], None]

    def time_defaults(self, tasks: Sequence[Task], deadline: float | None = None) -> None:
        requests = [Request(t, None) for t in tasks if not (t.default_seconds or t.problem)]
        for request, record in self.measurer.measure(requests, self.conditions, deadline):
            request.task.default_seconds = record.default_seconds or 0
            request.task.problem = record.detail

    def improve(self, tasks: Sequence[Task], deadline: float) -> None:
        """Until the deadline, or until no task has anything left to try."""
        timed = [task for task in tasks if task.space and task.default_seconds]
        remaining = list(timed)
        self._confirm(timed)  # a run that was cut short may have left a winner
        while remaining and time.monotonic() < deadline:
            self.strategy.learn(timed)
            chosen = by_promise(remaining)[: self.measurer.width]
            proposals = {task: self._proposals(task) for task in chosen}
            remaining = [task for task in remaining if proposals.get(task, True)]
            self._measure([each for listed in proposals.values() for each in listed], deadline)
            self._confirm(chosen)

    def _proposals(self, task: Task) -> list[Request]:
        count = min(_BATCH, self.most_trials - task.trials) if self.most_trials else _BATCH
        return [Request(task, p) for p in self.strategy.propose(task, count)] if count else []

    def _confirm(self, tasks: Sequence[Task]) -> None:
        """The best of many noisy trials flatters itself, so only a fresh one can keep it."""
        requests = []
        for task in tasks:
            unconfirmed = [each for each in task.latest.values() if each.status == "measured"]
            leader = min(unconfirmed, key=lambda each: each.ratio, default=None)
            if leader and leader.ratio < task.ratio * (1 - 2 * LEAST_GAIN):
                requests.append(Request(task, leader.choice, is_confirming=True))
        self._measure(requests, math.inf)

    def _measure(self, requests: Sequence[Request], deadline: float) -> None:
        last = time.monotonic()
        for request, record in self.measurer.measure(requests, self.conditions, deadline):
            request.task.records.append(record)
            request.task.trials += not request.is_confirming
            earlier, last = last, time.monotonic()
            request.task.spent += last - earlier
            self.on_record(record)
