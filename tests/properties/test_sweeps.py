"""Seeded sweeps of window geometry, matrix shapes and layout chains, on the CPU targets."""

import numpy as np

from support import random_models
from support.referee import check
from support.sweeps import RUNNABLE_TARGETS, pick, seeds


def check_on_some_cpu(make, seed):
    """Each vector width and each thread count leads to other tiles."""
    generator = np.random.default_rng(seed)
    case, expected = make(generator, seed)
    target, threads = pick(generator, RUNNABLE_TARGETS), pick(generator, [1, 2, 3])
    check(case, [0, 1, 3], expected, target=target, threads=threads)


@seeds(60)
def test_conv(seed):
    check_on_some_cpu(random_models.conv, seed)


@seeds(60)
def test_conv_transpose(seed):
    check_on_some_cpu(random_models.conv_transpose, seed)


@seeds(40)
def test_pools(seed):
    check_on_some_cpu(random_models.pools, seed)


@seeds(30)
def test_matmul(seed):
    check_on_some_cpu(random_models.matmul, seed)


@seeds(30)
def test_reduction(seed):
    check_on_some_cpu(random_models.reduction, seed)


@seeds(70)
def test_layout_chain(seed):
    check_on_some_cpu(random_models.layout_chain, seed)


@seeds(16)
def test_normalisation(seed):
    check_on_some_cpu(random_models.normalisation, seed)


@seeds(16)
def test_attention(seed):
    check_on_some_cpu(random_models.attention, seed)
