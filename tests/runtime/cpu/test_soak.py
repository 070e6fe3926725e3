"""Memory and threads stay flat. STEPWELL_TEST_SOAK=1 makes it 100,000 runs and 200 compilations."""

import itertools
import os
import statistics

import pytest

import stepwell
from support.serving import check_layer, feeds, growth, layer, needs_proc

pytestmark = needs_proc
RUNS, COMPILATIONS = (100_000, 200) if os.environ.get("STEPWELL_TEST_SOAK") else (2000, 10)
ROUNDS = 5


def assert_flat(step, count, heap, objects):
    """A leak shows in every round, and a table that doubles in one. Limits are for a round."""
    rounds = [growth(step, count // ROUNDS) for _ in range(ROUNDS)]
    limits = {"heap": heap, "objects": objects, "mappings": 0, "files": 0, "threads": 0}
    for name, limit in limits.items():
        assert statistics.median(each[name] for each in rounds) <= limit, rounds


@pytest.mark.parametrize("rows", [256, "n"])
def test_runs(rows):
    def run():
        assert model.run(given)["y"].tobytes() == expected

    model, given = stepwell.compile(layer(rows), threads=2), feeds()
    expected = model.run(given)["y"].tobytes()
    assert_flat(run, RUNS, heap=4000, objects=150)


def test_compilations(monkeypatch):
    """Each of a new shape, for one of many numbers of threads."""

    def compile_and_run():
        rows = next(shapes)
        check_layer(stepwell.compile(layer(rows), threads=2 + rows % 20), rows)

    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "0")
    shapes = itertools.count(256)
    assert_flat(compile_and_run, COMPILATIONS, heap=30_000, objects=400)
