"""What a run of the tuner found."""

from collections import Counter
from dataclasses import dataclass

from stepwell.passes.space import Point
from stepwell.pipelines.records.log import FAULTS
from stepwell.pipelines.tuning.tasks import Task


@dataclass(frozen=True)
class TaskReport:
    """Times are for one call. A layer's time is also that of its kernels."""

    name: str
    nodes: tuple[str, ...]
    calls: int
    is_tunable: bool
    default_seconds: float
    tuned_seconds: float
    trials: int
    """Those of earlier runs included."""
    faults: dict[str, int]
    """How many candidates were wrong, hung, crashed, or failed to compile."""
    choice: Point | None
    """None where the default stays."""
    problem: str
    """Why it could not be measured, if it could not."""

    @staticmethod
    def of(task: Task) -> "TaskReport":
        latest, best = task.latest.values(), task.best
        return TaskReport(
            name=task.name,
            nodes=task.nodes,
            calls=task.calls,
            is_tunable=task.space is not None,
            default_seconds=task.default_seconds,
            tuned_seconds=task.default_seconds * task.ratio,
            trials=len(latest),
            faults=dict(Counter(each.status for each in latest if each.status in FAULTS)),
            choice=best.choice if best else None,
            problem=task.problem,
        )


@dataclass(frozen=True)
class TuningReport:
    """The model's times are estimates: the sums of its kernels' times, each measured alone."""

    layers: tuple[TaskReport, ...]
    kernels: tuple[TaskReport, ...]
    """From the largest share of the run time."""
    default_seconds: float
    tuned_seconds: float
    trials: int
    """Of this run."""
    history: tuple[tuple[float, float], ...]
    """Seconds since tuning began, each with the model's time as it then stood."""
    typical: dict[str, int]
    """The size at which each open dimension was measured."""
