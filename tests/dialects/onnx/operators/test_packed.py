import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import stepwell
from stepwell.dialects.onnx.operators.packed import FORMATS
from support.models import graph


def unpacking(formats):
    inputs = ", ".join(f"uint8[{6 * size}] x{n}" for n, (_, size, _) in enumerate(formats.values()))
    nodes = [
        f'y{n} = DequantizePacked <format = "{name}", shape = [2, {3 * elements}]> (x{n})'
        for n, (name, (elements, _, _)) in enumerate(formats.items())
    ]
    return graph(inputs, "\n".join(nodes), ", ".join(f"y{n}" for n in range(len(nodes))), opset=29)


@pytest.mark.parametrize("level", [0, 3])
def test_every_format_on_random_bytes(level):
    case, generator = unpacking(FORMATS), np.random.default_rng(0)
    feeds = {name: generator.integers(0, 256, a.shape, np.uint8) for name, a in case.feeds.items()}
    feeds[f"x{list(FORMATS).index('gguf:mxfp4')}"][[0, 17, 34]] = 0, 1, 255
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(case.model).run(None, feeds)
    outputs = stepwell.compile(case.model, opt_level=level).run(feeds)
    for name, got, wanted in zip(FORMATS, outputs.values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, name)


@pytest.mark.parametrize(
    ("formats", "error", "message"),
    [
        ({"gguf:iq1_s": (256, 50, None)}, stepwell.UnsupportedError, "the format 'gguf:iq1_s'"),
        ({"gguf:q4_0": (32, 17, None)}, stepwell.ModelError, r"do not hold \[2, 96\]"),
    ],
)
def test_refusals(formats, error, message):
    with pytest.raises(error, match=message):
        stepwell.compile(unpacking(formats).model)
