"""What the seeded sweeps share. STEPWELL_TEST_SEEDS=1000:2000 runs them on other seeds."""

import os

import pytest

from stepwell.pipelines.backends.cpu.targets import TARGETS, cpu_of, machine_for


def runs_here(target):
    return not cpu_of(machine_for(target, 1)).obstacle


RUNNABLE_TARGETS = [target for target in TARGETS if runs_here(target)]


def seeds(count):
    first, _, end = os.environ.get("STEPWELL_TEST_SEEDS", f"0:{count}").partition(":")
    return pytest.mark.parametrize("seed", range(int(first), int(end)))


def pick(generator, options):
    return options[generator.integers(len(options))]


def sweep_size(usual):
    """No limit, once other seeds have been asked for."""
    return None if "STEPWELL_TEST_SEEDS" in os.environ else usual
