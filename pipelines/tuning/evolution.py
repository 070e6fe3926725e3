"""Proposes a task's next candidates: by evolution under the cost model, or at random."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from stepwell.passes.space import Point, Space, Value, distance
from stepwell.pipelines.records.log import identity
from stepwell.pipelines.tuning.cost_model import CostModel
from stepwell.pipelines.tuning.tasks import Task

_PARENTS = 6
_IMMIGRANTS = 24
_GENERATIONS = 3
_CHILDREN = 32
_CROSSING_SHARE = 0.25
_UNVETTED_ONE_IN = 3
_NEARBY_SHARE = 0.4  # of those; the others are drawn from the whole space
_DOUBT = 0.015  # added to each prediction at random, so that near ties take turns
_ATTEMPTS = 200  # draws that find nothing new, after which a space counts as exhausted


class Strategy(Protocol):
    def learn(self, tasks: Sequence[Task]) -> None: ...

    def propose(self, task: Task, count: int) -> list[Point]:
        """Choices that have not been tried. None means that there are no more."""


class RandomSearch:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def learn(self, tasks: Sequence[Task]) -> None:
        pass

    def propose(self, task: Task, count: int) -> list[Point]:
        assert task.space is not None
        return _untried(task, (_any(task.space, self._random) for _ in range(_ATTEMPTS)), count)


class Evolution:
    """It breeds from the default and the best choices so far, and the cost model selects."""

    def __init__(self, seed: int) -> None:
        self._random, self._model = random.Random(seed), CostModel(seed)

    def learn(self, tasks: Sequence[Task]) -> None:
        self._model.fit(tasks)

    def propose(self, task: Task, count: int) -> list[Point]:
        """Some places go to choices that the model has not vetted, or it would never see past
        the first hill that it climbed.
        """
        space = task.space
        assert space is not None
        timed = [(1.0, task.default), *((r.ratio, r.choice) for r in task.latest.values())]
        parents = [point for _, point in sorted(timed, key=lambda pair: pair[0])[:_PARENTS]]
        vetted = self._evolved(task, space, parents) if self._model.is_trained else []
        unvetted = (
            self._mutated(space, parents[0])
            if self._random.random() < _NEARBY_SHARE
            else _any(space, self._random, usual_share=0.5)
            for _ in range(_ATTEMPTS)
        )
        chosen = _untried(task, vetted, count - max(1, count // _UNVETTED_ONE_IN))
        return _untried(task, (point for each in (chosen, unvetted) for point in each), count)

    def _evolved(self, task: Task, space: Space[Any], parents: list[Point]) -> list[Point]:
        """Everything that was bred, from the most promising on."""
        ranked: dict[str, tuple[float, Point]] = {}
        young = [_any(space, self._random, usual_share=0.5) for _ in range(_IMMIGRANTS)]
        for _ in range(_GENERATIONS):
            young += [self._child(space, parents) for _ in range(_CHILDREN)]
            for point, cost in zip(young, self._model.predict(task, young), strict=True):
                ranked.setdefault(identity(point), (cost + self._random.gauss(0, _DOUBT), point))
            order = [point for _, point in sorted(ranked.values(), key=lambda pair: pair[0])]
            parents, young = [*parents[: _PARENTS // 2], *order[:_PARENTS]], []
        return order

    def _child(self, space: Space[Any], parents: Sequence[Point]) -> Point:
        choose = self._random.choice
        if len(parents) == 1 or self._random.random() > _CROSSING_SHARE:
            return self._mutated(space, choose(parents))
        pair = self._random.sample(parents, 2)
        return space.traced(lambda knob, _, usual: choose(pair).get(knob, usual))[1]

    def _mutated(self, space: Space[Any], parent: Point) -> Point:
        """One knob moves, most likely not far. Later knobs stay, or else follow it by default."""
        moved, follow = self._random.choice(space.free_knobs(parent) or [""]), False

        def decide(knob: str, options: Sequence[Value], usual: Value) -> Value:
            nonlocal follow
            if knob != moved:
                return usual if follow else parent.get(knob, usual)
            old, follow = parent.get(knob, usual), self._random.random() < 0.5
            others = sorted((o for o in options if o != old), key=lambda o: distance(o, old))
            return self._random.choices(others, [1 / (n + 2) for n in range(len(others))])[0]

        return space.traced(decide)[1]


STRATEGIES: dict[str, Callable[[int], Strategy]] = {"evolution": Evolution, "random": RandomSearch}


def _any(space: Space[Any], source: random.Random, usual_share: float = 0) -> Point:
    def decide(_: str, options: Sequence[Value], usual: Value) -> Value:
        return usual if source.random() < usual_share else source.choice(options)

    return space.traced(decide)[1]


def _untried(task: Task, points: Iterable[Point], count: int) -> list[Point]:
    seen, found = {identity(task.default), *task.latest}, list[Point]()
    for point in points:
        if len(found) == count:
            break
        if (key := identity(point)) not in seen:
            seen.add(key)
            found.append(point)
    return found
