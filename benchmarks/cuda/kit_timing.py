"""Times a model beside PyTorch with cuDNN, replayed as a CUDA graph at the same precision."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torchvision
from torch.fx.experimental.optimization import fuse

import stepwell

HEADING = (
    "| Model | Precision | Stepwell, us | With Python, us | Rival, us | Speed-up |\n"
    "|---|---|--:|--:|--:|--:|"
)
_CALLS, _SAMPLES = 20, 7
_HEAD_START = 40_000_000  # cycles, some 20 ms


def device_microseconds(run: Callable[[], object]) -> float:
    """The GPU is held back while the calls queue up, so that Python's time does not count."""

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_HEAD_START)
        start.record()
        for _ in range(_CALLS):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / _CALLS

    run()
    return statistics.median(sample() for _ in range(_SAMPLES))


def latency_microseconds(run: Callable[[], object]) -> float:
    def sample() -> float:
        started = time.perf_counter()
        run()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) * 1e6

    return statistics.median(sample() for _ in range(_CALLS))


@torch.no_grad()
def pytorch_microseconds(network: str, shape: tuple[int, ...], precision: str) -> float:
    """With batch norm folded, cuDNN's own search, and the faster of the two layouts."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype, times = torch.float16 if precision == "fp16" else torch.float32, []
    for layout in torch.contiguous_format, torch.channels_last:
        module = fuse(torchvision.models.get_model(network).eval()).to(
            "cuda", dtype, memory_format=layout
        )
        image = torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=layout)
        for _ in range(3):  # cuDNN must finish its search before the capture
            module(image)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            module(image)
        times.append(device_microseconds(graph.replay))
    return min(times)


def race(name: str, model: stepwell.Model, feeds: Mapping[str, np.ndarray], precision: str) -> str:
    """A row of the table. The rival of a model that is no network is filling its output."""
    inputs = {key: torch.from_numpy(array).cuda() for key, array in feeds.items()}
    outputs = {key: torch.from_dlpack(array) for key, array in model.run(inputs).items()}
    ours, latency = (
        measure(lambda: model.run(inputs, out=outputs))
        for measure in (device_microseconds, latency_microseconds)
    )
    network = name.rpartition("-b")[0]
    if network in torchvision.models.list_models():
        rival = pytorch_microseconds(network, model.inputs[0].shape, precision)
    else:
        rival = device_microseconds(lambda: [array.fill_(1.5) for array in outputs.values()])
    return (
        f"| {name} | {precision} | {ours:.0f} | {latency:.0f} | {rival:.0f} | {rival / ours:.2f}x |"
    )
