"""The kit's models, by name. They are seeded, so both machines make the same weights."""

import numpy as np
import onnx
from kit_layers import LAYERS
from networks import NETWORKS

from support.models import CASE_PATHS, Case, load_case

CASES = {path.stem: path for path in CASE_PATHS}
TIMED_NETWORKS = [
    f"{name}-b{batch}" for name in ("resnet18", "resnet50", "mobilenet_v2") for batch in (1, 32)
]
NAMES = [*CASES, *LAYERS, *TIMED_NETWORKS]
UPSAMPLING = "depthwise-deconv-upsample16"
LARGE = {
    UPSAMPLING,
    "conv3d-same-uneven-kernel",
    *(name for name in TIMED_NETWORKS if name.endswith("b32")),
}


def make_case(name: str) -> Case:
    if name in CASES:
        return load_case(CASES[name], shrink=False)
    if name in LAYERS:
        return LAYERS[name]()
    network, _, batch = name.rpartition("-b")
    model = NETWORKS[network]()
    (image,), (output,) = model.graph.input, model.graph.output
    del model.graph.value_info[:]
    for value in image, output:
        value.type.tensor_type.shape.dim[0].dim_value = int(batch)
    shape = [dimension.dim_value for dimension in image.type.tensor_type.shape.dim]
    return Case(
        model, {image.name: np.random.default_rng(0).standard_normal(shape, np.float32)}, {}
    )


def initializers(case: Case) -> dict[str, np.ndarray]:
    return {each.name: onnx.numpy_helper.to_array(each) for each in case.model.graph.initializer}
