import numpy as np

from simulator.installing import simulated_gpu
from support.random_models.nesting import nested_control_flow
from support.reference import check
from support.sweeps import seeds


@seeds(8)
def test_nested_control_flow(seed):
    case, expected = nested_control_flow(np.random.default_rng(seed), seed)
    if seed % 4 == 3:
        with simulated_gpu(80):
            check(case, [3], expected, target="cuda")
    else:
        check(case, [(0, 1, 3)[seed % 4]], expected)
