"""The graphs in cases/, assembled by ptxas and run on the simulator through the real runtime."""

import pytest

from simulator.installing import simulated_gpu
from support import models
from support.reference import check, expected_outputs

CONTRACTIONS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


@pytest.mark.parametrize("path", models.CASE_PATHS, ids=lambda path: path.stem)
def test_case(path):
    case = models.load_case(path)
    expected, last_level = expected_outputs(case), 3 if path.stem.startswith("nan-") else 4
    contracts = any(node.op_type in CONTRACTIONS for node in case.model.graph.node)
    for architecture, levels in (80, [0, 1, 3]), (90, [2, last_level]):
        with simulated_gpu(architecture):
            check(case, levels, expected, target="cuda")
            for precision in ["tf32", "fp16"] * contracts:
                check(case, [3], expected, target="cuda", precision=precision)
