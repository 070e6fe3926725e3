"""Measures how fast this machine can compute, and how fast it can move memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import onnx

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.device import Gpu
from stepwell.dialects.machine import Machine
from stepwell.pipelines.codegen import Effort, generate
from stepwell.pipelines.compilation import Settings, opened
from stepwell.pipelines.profiling import build_profiler
from stepwell.pipelines.targets import Target
from stepwell.runtime.cpu.linker import LinkedCode

STREAMED_ELEMENTS = 1 << 25  # 128 MiB in and as much out, which no cache holds
GPU_MATRIX_SIDE = 4096
_CHAINS, _STEPS, _TRIES = 12, 10_000_000, 5  # enough chains to hide the latency of an FMA


@dataclass(frozen=True)
class Peaks:
    flops: float
    """In a second. A CPU's is of bare FMAs; a GPU's is of Stepwell's own large matrix product."""
    bytes: float


def measure_peaks(target: Target, threads: int) -> Peaks:
    if isinstance(target, Gpu):
        settings = Settings("cuda", precision=target.precision)
        side = GPU_MATRIX_SIDE
        flops = 2 * side**3 / _longest_kernel("MatMul (x, x)", [side, side], settings)
    else:
        settings, flops = Settings(threads=threads), _fma_rate(replace(target, threads=threads))
    seconds = _longest_kernel("Neg (x)", [STREAMED_ELEMENTS], settings)
    return Peaks(flops, 2 * STREAMED_ELEMENTS * FLOAT32.itemsize / seconds)


def _longest_kernel(node: str, shape: list[int], settings: Settings) -> float:
    text = f'<ir_version: 8, opset_import: ["" : 17]> peak (float{shape} x) => (y) {{ y = {node} }}'
    with opened(onnx.parser.parse_model(text), settings) as compilation:
        profiler = build_profiler(compilation)
    feeds = {"x": np.ones(shape, FLOAT32)}
    return min(max(profiler.measure_once(feeds)) for _ in range(_TRIES))


def _fma_rate(machine: Machine) -> float:
    lanes = machine.lanes(FLOAT32)
    code = LinkedCode([generate(_fma_loop(lanes), machine, Effort.LOOPS)])
    loop = ctypes.CFUNCTYPE(None, ctypes.c_int64)(code.address("fma_loop"))
    with ThreadPoolExecutor(machine.threads) as threads:

        def once() -> float:
            started = time.perf_counter()
            list(threads.map(loop, [_STEPS] * machine.threads))
            return time.perf_counter() - started

        seconds = min(once() for _ in range(_TRIES))
    return 2 * lanes * _CHAINS * _STEPS * machine.threads / seconds


def _fma_loop(lanes: int) -> str:
    """As LLVM IR. Volatile accesses keep the chains from being merged or dropped."""
    vector, chains = f"<{lanes} x float>", range(_CHAINS)
    lines = [
        "define void @fma_loop(i64 %count) {",
        f"entry: %cell = alloca {vector}",
        f"store volatile {vector} splat (float 0.5), ptr %cell",
        *(f"%start{n} = load volatile {vector}, ptr %cell" for n in [*chains, "_factor"]),
        "br label %loop",
        "loop: %step = phi i64 [0, %entry], [%next, %loop]",
        *(f"%old{n} = phi {vector} [%start{n}, %entry], [%new{n}, %loop]" for n in chains),
        *(
            f"%new{n} = call {vector} @llvm.fmuladd.v{lanes}f32({vector} %old{n}, "
            f"{vector} %start_factor, {vector} %start_factor)"
            for n in chains
        ),
        "%next = add i64 %step, 1",
        "%more = icmp ult i64 %next, %count",
        "br i1 %more, label %loop, label %done",
        "done:",
        *(f"store volatile {vector} %new{n}, ptr %cell" for n in chains),
        "ret void }",
    ]
    return "\n".join(lines)
