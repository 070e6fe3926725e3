"""The search, on made-up timings: so these tests do not depend on the machine."""

import math
import random
import statistics

import pytest

from stepwell.passes.space import Space
from stepwell.pipelines.records.log import Record
from stepwell.pipelines.tuning.evolution import Evolution, RandomSearch
from stepwell.pipelines.tuning.scheduler import by_promise
from stepwell.pipelines.tuning.search import Search
from stepwell.pipelines.tuning.tasks import Task
from stepwell.pipelines.tuning.turns import time_in_turns

BEST = {"a": 3, "b": 14, "c": 9, "d": 6, "e": 11}


class Valley(Space):
    def __init__(self, side=16):
        self.side = side

    def draw(self, pick):
        return {knob: pick(knob, range(1, self.side + 1), 1) for knob in BEST}


def seconds(point):
    return 1 + sum(abs(math.log(point[knob] / best)) for knob, best in BEST.items())


class Measurer:
    width = 1

    def __init__(self, cost=seconds, confirmed="kept"):
        self.cost, self.confirmed = cost, confirmed

    def measure(self, requests, conditions, deadline):
        for each in requests:
            status = self.confirmed if each.is_confirming else "measured"
            times = self.cost(each.choice), self.cost(each.task.default)
            yield each, Record(each.task.name, each.choice, status, *times)


def task(name="k", calls=1, time=1.0, flops=0, side=16):
    default = Valley(side).near({})[1]
    return Task(name, (), calls, None, None, Valley(side), default, flops, default_seconds=time)


def searched(strategy, trials, measurer=None, **fields):
    Search(measurer or Measurer(), None, strategy, trials, id).improve(
        [t := task(**fields)], math.inf
    )
    return t


def test_the_cost_model_beats_random_search():
    def found(strategy):
        return statistics.mean(seconds(searched(strategy(n), 60).best.choice) for n in range(3))

    assert found(Evolution) < 1.5 < 1.9 < found(RandomSearch)


@pytest.mark.parametrize("strategy", [Evolution, RandomSearch])
def test_no_choice_is_tried_twice_and_a_small_space_ends_the_search(strategy):
    done = searched(strategy(0), None, side=2)
    assert done.trials == len(done.latest) == 2**5 - 1


def test_a_winner_that_loses_its_second_measurement_is_not_kept():
    done = searched(RandomSearch(0), 12, Measurer(confirmed="dropped"))
    assert (done.best, done.ratio) == (None, 1)
    assert "dropped" in [record.status for record in done.records]


def test_the_budget_goes_where_time_will_fall_most():
    efficient, wasteful = task("efficient", flops=100), task("wasteful", flops=50)
    frequent, small = task("frequent", calls=3, flops=50), task("small", time=0.01)
    tasks = [small, efficient, wasteful, frequent]
    assert by_promise(tasks) == [frequent, wasteful, efficient, small]
    frequent.records = [Record("frequent", {"a": n}, "measured", 1.0, 1.0) for n in range(60)]
    assert by_promise(tasks)[0] == wasteful


@pytest.mark.parametrize(("ratio", "wins"), [(1, 0), (0.995, 0), (0.9, 50)])
def test_only_a_gain_beyond_the_noise_wins_a_duel(ratio, wins):
    noise, drift = random.Random(0), iter(range(10**6))

    def timer(cost):
        return lambda: cost * noise.lognormvariate(0, 0.03) * (1 + next(drift) / 500)

    assert sum(time_in_turns(timer(1), timer(ratio), 0, 41).is_won for _ in range(50)) == wins
