"""What the seeded sweeps share. STEPWELL_TEST_SEEDS=1000:2000 runs them on other seeds."""

import os

import pytest

from stepwell.pipelines.targets import TARGETS, runs_here

RUNNABLE_TARGETS = [target for target in TARGETS if runs_here(target)]


def seeds(count):
    first, _, end = os.environ.get("STEPWELL_TEST_SEEDS", f"0:{count}").partition(":")
    return pytest.mark.parametrize("seed", range(int(first), int(end)))


def pick(generator, options):
    return options[generator.integers(len(options))]


def machine_options(generator):
    """A vector width and a thread count, since each leads to other tiles."""
    return {"target": pick(generator, RUNNABLE_TARGETS), "threads": pick(generator, [1, 2, 3])}
