"""The seeded sweeps of tests/properties, and ONNX's node cases, on the simulator."""

import numpy as np
import pytest

from simulator.installing import simulated_gpu
from support import random_models
from support.node_cases import spread_over_operators, surprises
from support.referee import check
from support.sweeps import pick, seeds, sweep_size


def check_on_some_gpu(make, seed, precisions=("fp32", "tf32", "fp16")):
    generator = np.random.default_rng(seed)
    case, expected = make(generator, seed)
    architecture, multiprocessors = pick(generator, [80, 86, 90, 90]), pick(generator, [1, 4, 132])
    with simulated_gpu(architecture, multiprocessors):
        level = pick(generator, [0, 1, 3, 3, 3, 3, 3])
        check(case, [level], expected, target="cuda", precision=pick(generator, precisions))


@seeds(40)
def test_conv(seed):
    check_on_some_gpu(random_models.conv, seed)


@seeds(40)
def test_conv_transpose(seed):
    check_on_some_gpu(random_models.conv_transpose, seed)


@seeds(12)
def test_pools(seed):
    check_on_some_gpu(random_models.pools, seed)


@seeds(30)
def test_matmul(seed):
    check_on_some_gpu(random_models.matmul, seed)


@seeds(30)
def test_reduction(seed):
    check_on_some_gpu(random_models.reduction, seed, ["fp32"])


@seeds(30)
def test_layout_chain(seed):
    check_on_some_gpu(random_models.layout_chain, seed)


@seeds(10)
def test_normalisation(seed):
    check_on_some_gpu(random_models.normalisation, seed)


@seeds(10)
def test_attention(seed):
    check_on_some_gpu(random_models.attention, seed)


@pytest.mark.parametrize("shard", range(4))
def test_node_cases(shard):
    with simulated_gpu():
        assert surprises(spread_over_operators(sweep_size(2))[shard::4], device="CUDA") == {}
