"""The models that the benchmarks run, by name or by path, with their inputs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from stepwell.dialects.onnx.loading.external import embed_external_data
from stepwell.dialects.onnx.loading.models import load_model
from stepwell.dialects.onnx.loading.signature import Signature
from stepwell.tools.common.feeds import random_feeds

ROOT = Path(__file__).resolve().parents[1]
NETWORKS = ["resnet18", "resnet50", "mobilenet_v2", "unet", "conv3d"]
CASES = [
    "winograd-non-square",
    "depthwise-deconv-upsample16",
    "conv3d-same-uneven-kernel",
    "grouped-deconv",
]


def write_workload(name: str, folder: Path) -> Path:
    """Writes `folder`/model.onnx, and its inputs as model.npz. Gives the former."""
    path = folder / "model.onnx"
    if name in NETWORKS:
        subprocess.run([sys.executable, ROOT / "examples/networks.py", name, path], check=True)
    source = ROOT / f"tests/cases/founding/{name}.onnxtxt" if name in CASES else Path(name)
    model = load_model(path if name in NETWORKS else source)
    feeds = random_feeds(
        [each.bound() for each in Signature(model.graph, {}).inputs], seed=0, largest=1
    )
    for value in list(model.graph.input):
        if name in CASES and value.name.startswith("w_"):  # which is how the cases mark weights
            weight = onnx.numpy_helper.from_array(feeds.pop(value.name), value.name)
            model.graph.initializer.append(weight)
            model.graph.input.remove(value)
    embed_external_data(model)
    onnx.save(model, path)
    np.savez(path.with_suffix(".npz"), **feeds)
    return path
