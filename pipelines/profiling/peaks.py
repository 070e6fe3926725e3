"""Measures how fast this machine can compute, and how fast it can move memory."""

from dataclasses import dataclass

import numpy as np
import onnx

from stepwell.dialects.builtin import FLOAT32, new_context
from stepwell.pipelines.backends.registry import AnyBackend
from stepwell.pipelines.driver.compilation import Compilation, import_for
from stepwell.pipelines.profiling.profiler import build_profiler
from stepwell.runtime.process.timing import repeated

STREAMED_ELEMENTS = 1 << 25  # 128 MiB in and as much out, which no cache holds
MATRIX_SIDE = 4096
_TRIES = 5


@dataclass(frozen=True)
class Peaks:
    flops: float
    """In a second. A CPU's is of bare FMAs; a GPU's is of Stepwell's own large matrix product."""
    bytes: float


def measure_peaks(backend: AnyBackend, threads: int) -> Peaks:
    backend, side = backend.installed(threads), MATRIX_SIDE
    flops = backend.peak_flops() or 2 * side**3 / _longest_kernel(
        "MatMul (x, x)", [side, side], backend
    )
    seconds = _longest_kernel("Neg (x)", [STREAMED_ELEMENTS], backend)
    return Peaks(flops, 2 * STREAMED_ELEMENTS * FLOAT32.itemsize / seconds)


def _longest_kernel(node: str, shape: list[int], backend: AnyBackend) -> float:
    text = f'<ir_version: 8, opset_import: ["" : 17]> peak (float{shape} x) => (y) {{ y = {node} }}'
    with new_context():
        module, weights = import_for(backend.target, onnx.parser.parse_model(text))
        pipeline = backend.standard_pipeline(3)
        profiler = build_profiler(Compilation(module, pipeline, lambda: weights, backend.device))
    feeds = {"x": np.ones(shape, FLOAT32)}
    return min(repeated(lambda: max(profiler.measure_once(feeds)), least=_TRIES))
