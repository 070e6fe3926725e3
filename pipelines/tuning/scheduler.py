"""Decides which tasks get the next trials: those where the model's time should fall most."""

from collections.abc import Sequence

from stepwell.pipelines.tuning.tasks import Task

_RECENT_TRIALS = 12
_LEAST_HEADROOM, _MOST_HEADROOM = 0.05, 0.4
_HALVING_TRIALS = 12  # after this many, half of a task's headroom counts as out of reach
_USUAL_TRIAL_SECONDS = 0.2


def by_promise(tasks: Sequence[Task]) -> list[Task]:
    """From the most seconds of a run that a second of tuning is expected to save."""
    best_rate = max((task.flops / _seconds(task) for task in tasks), default=0)
    return sorted(tasks, key=lambda task: -_expected_gain(task, best_rate) / _trial_seconds(task))


def _seconds(task: Task) -> float:
    return task.default_seconds * task.ratio


def _expected_gain(task: Task, best_rate: float) -> float:
    """What it has lately gained, and its distance from the rate of the most efficient kernel."""
    tried = len(task.latest)
    earlier = [r.ratio for r in task.records[:-_RECENT_TRIALS] if r.status == "kept"]
    recent = min(earlier, default=1) / task.ratio - 1
    gap = 1 - task.flops / _seconds(task) / best_rate if best_rate else 1
    headroom = min(max(gap, _LEAST_HEADROOM), _MOST_HEADROOM) / (1 + tried / _HALVING_TRIALS)
    return task.calls * _seconds(task) * (min(recent, _MOST_HEADROOM) / 2 + headroom)


def _trial_seconds(task: Task) -> float:
    return (task.spent + _USUAL_TRIAL_SECONDS) / (task.trials + 1)
