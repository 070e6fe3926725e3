"""ONNX's node cases, on the simulator."""

import pytest

from simulator.installing import simulated_gpu
from support.node_cases import spread_over_operators, surprises
from support.sweeps import sweep_size


@pytest.mark.parametrize("shard", range(4))
def test_node_cases(shard):
    with simulated_gpu():
        assert surprises(spread_over_operators(sweep_size(1))[shard::4], device="CUDA") == {}
