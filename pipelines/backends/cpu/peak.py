"""Measures how fast a CPU can do bare FMAs."""

import concurrent.futures  # its executors cannot be imported once Python's shutdown has begun
import ctypes

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.targets.machine import Machine
from stepwell.pipelines.backends.cpu.codegen import Effort, generate
from stepwell.runtime.cpu.linker import LinkedCode
from stepwell.runtime.process.timing import repeated, seconds_of

_CHAINS, _STEPS, _TRIES = 12, 10_000_000, 5  # enough chains to hide the latency of an FMA


def fma_rate(machine: Machine) -> float:
    lanes = machine.lanes(FLOAT32)
    code = LinkedCode([generate(_fma_loop(lanes), machine, Effort.LOOPS)])
    loop = ctypes.CFUNCTYPE(None, ctypes.c_int64)(code.address("fma_loop"))
    with concurrent.futures.ThreadPoolExecutor(machine.threads) as threads:

        def once() -> float:
            return seconds_of(lambda: list(threads.map(loop, [_STEPS] * machine.threads)))

        seconds = min(repeated(once, least=_TRIES))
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
