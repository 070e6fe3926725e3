"""Each Winograd tile, forced on layers of any kernel, stride, image, channels and padding."""

from dataclasses import replace

import numpy as np

from stepwell.dialects.algorithms.winograd import ConvolutionShape
from stepwell.passes.graph.winograd import Winograd
from support.models import attributes, graph, tensor
from support.passes import STANDARD, ir_after, outputs_after
from support.reference import assert_agree, expected_outputs
from support.sweeps import pick, seeds

CHANNELS = [8, 9, 16, 23, 32, 48, 64, 100, 144, 256]
WINDOWS = [
    *((kernel, (1, 1)) for kernel in [(3, 3), (2, 2), (5, 5), (7, 7), (1, 7), (3, 1), (3, 4)]),
    *((kernel, (2, 2)) for kernel in [(3, 3), (4, 4), (7, 7), (1, 3), (5, 1)]),
    ((3, 3), (1, 2)),
    ((5, 4), (3, 1)),
]


@seeds(36)
def test_layer_with_a_fused_residual(seed):
    generator = np.random.default_rng(seed)
    batch, channels, features = (pick(generator, each) for each in ([1, 2], CHANNELS, CHANNELS))
    kernel, strides = WINDOWS[seed // 2 % len(WINDOWS)] if seed % 2 else WINDOWS[0]
    sizes, pads = generator.integers(kernel, 30), generator.integers(0, 3, 4)
    result = [batch, features, *((sizes + pads[:2] + pads[2:] - kernel) // strides + 1)]
    shapes = {"x": [batch, channels, *sizes], "w_": [features, channels, *kernel], "skip": result}
    settings = attributes(pads=pads, strides=strides)
    case = graph(
        ", ".join(tensor(name, shape) for name, shape in shapes.items()),
        f"c = Conv {settings} (x, w_)  s = Add (c, skip)  y = Relu (s)",
        seed=seed,
    )
    tiles = ConvolutionShape(batch, *result[2:], channels, features, kernel, strides).tiles
    forced = Winograd(tile=int(pick(generator, tiles)))
    passes = tuple(forced if each == Winograd() else each for each in STANDARD.optimize)
    assert "winograd" in ir_after(case, *passes, *STANDARD.outline).calls
    pipeline, threads = replace(STANDARD, optimize=passes), pick(generator, [1, 2, 3])
    assert_agree(outputs_after(case, rest=pipeline, threads=threads), expected_outputs(case))
