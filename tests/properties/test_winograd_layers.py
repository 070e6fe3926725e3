"""Each Winograd tile, forced on layers of any image size, channel count and padding."""

from dataclasses import replace

import numpy as np

from stepwell.passes.graph.winograd import Winograd
from support.models import attributes, graph, tensor
from support.passes import STANDARD, ir_after, outputs_after
from support.referee import assert_agree, expected_outputs
from support.sweeps import pick, seeds

CHANNELS = [8, 9, 16, 23, 32, 48, 64, 100, 144, 256]


@seeds(36)
def test_layer_with_a_fused_residual(seed):
    generator = np.random.default_rng(seed)
    batch, channels, features = (pick(generator, each) for each in ([1, 2], CHANNELS, CHANNELS))
    sizes, pads = generator.integers(3, 30, 2), generator.integers(0, 3, 4)
    result = [batch, features, *(sizes + pads[:2] + pads[2:] - 2)]
    shapes = {"x": [batch, channels, *sizes], "w_": [features, channels, 3, 3], "skip": result}
    case = graph(
        ", ".join(tensor(name, shape) for name, shape in shapes.items()),
        f"c = Conv {attributes(pads=pads)} (x, w_)  s = Add (c, skip)  y = Relu (s)",
        seed=seed,
    )
    forced = Winograd(tile=2 + 2 * (seed % 3))
    passes = tuple(forced if each == Winograd() else each for each in STANDARD.optimize)
    assert "winograd" in ir_after(case, *passes, *STANDARD.outline).calls
    pipeline, threads = replace(STANDARD, optimize=passes), pick(generator, [1, 2, 3])
    assert_agree(outputs_after(case, rest=pipeline, threads=threads), expected_outputs(case))
