"""Memory and threads stay flat. STEPWELL_TEST_SOAK=1 makes it 100,000 runs and 200 compilations."""

import os

import pytest

import stepwell
from fuzzing.checked_mode import unchecked_mode
from support.serving import check_layer, feeds, growth, layer, needs_proc

pytestmark = needs_proc
RUNS, COMPILATIONS = (100_000, 200) if os.environ.get("STEPWELL_TEST_SOAK") else (2000, 10)


def assert_flat(grown, heap, objects):
    print(grown)
    assert grown["threads"] <= 0 and grown["files"] <= 0
    assert grown["mappings"] < 10 and grown["heap"] < heap and grown["objects"] < objects


@pytest.mark.parametrize("rows", [256, "n"])
def test_runs(rows):
    model, given = stepwell.compile(layer(rows), threads=2), feeds()
    with unchecked_mode():
        expected = model.run(given)["y"].tobytes()

        def run(number):
            assert model.run(given)["y"].tobytes() == expected

        growth(run, 100)
        assert_flat(growth(run, RUNS), heap=16_000, objects=500)


def test_compilations(monkeypatch):
    """Each of a new shape, for one of many numbers of threads."""

    def compile_and_run(number):
        check_layer(stepwell.compile(layer(rows := next(shapes)), threads=2 + number % 20), rows)

    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "0")
    shapes = iter(range(256, 1000))
    growth(compile_and_run, 3)
    grown = growth(compile_and_run, COMPILATIONS)
    assert_flat(grown, heap=50_000 + 500 * COMPILATIONS, objects=1000 + 10 * COMPILATIONS)
