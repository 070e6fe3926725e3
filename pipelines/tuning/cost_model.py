"""Learns from all tasks' trials how a choice's time compares with its default's."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from stepwell.passes.space import Features, Point, Value
from stepwell.pipelines.records.log import identity
from stepwell.pipelines.tuning.extras import require
from stepwell.pipelines.tuning.tasks import Task
from stepwell.runtime.memory import Array

_FEWEST_TRIALS = 8
_WORST_RATIO = 4  # of a task's best; how much slower than that a choice is does not matter
_TREES = 60
_SETTINGS = {
    "objective": "huber",
    "alpha": 0.3,
    "learning_rate": 0.15,
    "num_leaves": 24,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "feature_fraction": 0.6,
    "max_bin": 63,
    "num_threads": 1,  # threads that spin would disturb the timing
    "verbose": -1,
}


class CostModel:
    """Gradient-boosted trees on the logarithm of the ratio."""

    def __init__(self, seed: int) -> None:
        self._lightgbm, self._seed = require("lightgbm"), seed
        self._booster = None
        self._columns: list[str] = []
        self._known: dict[tuple[str, str], Features] = {}

    @property
    def is_trained(self) -> bool:
        return self._booster is not None

    def fit(self, tasks: Sequence[Task]) -> None:
        """Fast choices weigh most, since it is among those that the ranking must be right."""
        rows, costs, weights = [], [], []
        for task in (task for task in tasks if task.records):
            tried = [(task.default, 1.0), *((r.choice, r.ratio) for r in task.latest.values())]
            best = min(ratio for _, ratio in tried)
            for point, ratio in tried:
                rows.append(self._features(task, point))
                costs.append(math.log(capped := min(ratio, _WORST_RATIO * best)))
                weights.append((best / capped) ** 2)
        if len(rows) >= _FEWEST_TRIALS:
            self._columns = sorted({name for row in rows for name in row})
            data = self._lightgbm.Dataset(self._matrix(rows), np.array(costs), weight=weights)
            self._seed += 1  # other trees each time, so one blind spot does not last
            self._booster = self._lightgbm.train({**_SETTINGS, "seed": self._seed}, data, _TREES)

    def predict(self, task: Task, points: Sequence[Point]) -> list[float]:
        assert self._booster is not None
        matrix = self._matrix([self._features(task, point) for point in points])
        return list(self._booster.predict(matrix, num_threads=1))

    def _matrix(self, rows: Sequence[Features]) -> Array:
        return np.array(
            [[row.get(name, math.nan) for name in self._columns] for row in rows], float
        )

    def _features(self, task: Task, point: Point) -> Features:
        """Each also as a multiple of the default's, which is what carries over between tasks."""
        own, default = self._plain(task, point), self._plain(task, task.default)
        changes = {f"{k} change": (v + 0.01) / (default.get(k, v) + 0.01) for k, v in own.items()}
        return own | changes | {"task": _number(task.name), "seconds": task.default_seconds}

    def _plain(self, task: Task, point: Point) -> Features:
        if (key := (task.name, identity(point))) not in self._known:
            assert task.space is not None
            choice, legal = task.space.near(point)
            knobs = {knob: _number(value) for knob, value in legal.items()}
            self._known[key] = knobs | task.space.features(choice)
        return self._known[key]


def _number(value: Value) -> float:
    if isinstance(value, tuple):
        return sum(item * 16**place for place, item in enumerate(reversed(value))) + len(value)
    return zlib.crc32(value.encode()) if isinstance(value, str) else max(value, 0)
