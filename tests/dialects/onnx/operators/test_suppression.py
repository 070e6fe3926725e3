import numpy as np
import pytest

import stepwell
from support.models import Case, graph
from support.reference import assert_agree, expected_outputs

INPUTS = "float[B,N,4] boxes, float[B,C,N] scores, int64[1] most, float[1] iou, float[1] least"


def feeds_for(batch, classes, count, most, least, iou=0.3):
    """Scores have ties; some boxes are flipped, and some have no area."""
    random = np.random.default_rng(count)
    return {
        "boxes": random.integers(-2, 12, (batch, count, 4)).astype(np.float32),
        "scores": random.integers(0, 200, (batch, classes, count)).astype(np.float32) / 200,
        "most": np.array([most]),
        "iou": np.float32([iou]),
        "least": np.float32([least]),
    }


@pytest.mark.parametrize(
    ("operands", "centred", "level", "calls"),
    [
        ("most, iou, least", 0, 3, [(2, 3, 300, 40, 0.6), (2, 3, 300, 40, 2), (1, 1, 0, 4, 0)]),
        ("most, iou", 1, 3, [(1, 2, 20, 2**62, 0), (1, 2, 20, -1, 0)]),
        ("most", 0, 0, [(2, 1, 9, 2, 0)]),
    ],
)
def test_against_onnx_runtime(operands, centred, level, calls):
    nodes = f"y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, {operands})"
    source = graph(INPUTS, nodes).model
    model = stepwell.compile(source, opt_level=level)
    for feeds in (feeds_for(*call) for call in calls):
        assert_agree(model.run(feeds), expected_outputs(Case(source, feeds, {})))


def test_bad_inputs():
    source = graph(INPUTS, "y = NonMaxSuppression (boxes, scores, most, iou)").model
    model, feeds = stepwell.compile(source, opt_level=0), feeds_for(1, 1, 3, 2, 0, iou=1.5)
    with pytest.raises(stepwell.InputError, match=r"NonMaxSuppression.*outside \[0, 1\]"):
        model.run(feeds)
    with pytest.raises(stepwell.InputError, match="do not suit scores"):
        model.run(feeds | {"boxes": feeds["boxes"][:, :2]})
