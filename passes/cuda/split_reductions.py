"""Split-K: shares a matrix product's reduction among blocks, where its tiles are too few."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects import affine
from stepwell.dialects.builtin import FLOAT32, Shape, before, erase_unused
from stepwell.dialects.contraction import Contraction
from stepwell.dialects.device import Gpu
from stepwell.dialects.linalg import Generic, reduce
from stepwell.dialects.tensor import Tensor
from stepwell.dialects.window import ceil_div
from stepwell.passes.base import Pass
from stepwell.passes.cuda.gemm import Gemm
from stepwell.passes.cuda.gemm_cost import GemmSize, best_cycles, streaming_cycles
from stepwell.passes.graph.rewriting import (
    constant_values,
    main_function,
    reductions,
    replace_result,
)

_MOST_PARTS = 64


@dataclass(frozen=True)
class SplitReductions(Pass):
    """One generic computes partial sums, and a second adds them in a fixed order."""

    name = "split-reductions"

    def apply(self, module: ir.Module) -> None:
        main, gpu = main_function(module), Gpu.of(module)
        constants = constant_values(main)
        for op, generic in reductions(main):
            plain = Contraction.of(generic) and not generic.notes.keys() - {"declined"}
            gemm = Gemm.planned_for(generic) if plain and op.result not in constants else None
            if gemm is None or not gemm.is_worth_tiling or gemm.limits:
                continue
            parts = min(
                _splits(generic.window, gemm.step_length), key=lambda p: _cycles(gemm, p, gpu)
            )
            if math.prod(parts) > 1:
                with before(op):
                    replace_result(op, _split(generic, parts))
        erase_unused(main.block)


def _splits(window: Shape, step_length: int) -> Iterator[Shape]:
    """Parts for each loop: outer loops go whole, and the last keeps whole steps."""
    *outer, last = window
    for whole in range(len(outer) + 1):
        taps = (*outer[:whole], *[1] * (len(outer) - whole))
        for count in range(1, _MOST_PARTS // math.prod(taps) + 1):
            if count == 1 or last % (count * step_length) == 0:
                yield *taps, count


def _cycles(gemm: Gemm, parts: Shape, gpu: Gpu) -> float:
    count, total = gemm.nest.count, math.prod(parts)
    sides = count(gemm.batch) * total, count(gemm.rows), count(gemm.columns)
    adding = streaming_cycles(math.prod(sides) * FLOAT32.itemsize, gpu) if total > 1 else 0
    return best_cycles(GemmSize(*sides, ceil_div(gemm.steps, total)), gpu) + adding


def _split(generic: Generic, parts: Shape) -> Tensor:
    counts = tuple(count for count in parts if count > 1)
    window = tuple(extent // count for extent, count in zip(generic.window, parts, strict=True))
    numbers = iter(affine.loops(len(counts)))
    inner = affine.loops(len(generic.extents), len(counts))
    terms = [
        next(numbers) * extent + index if count > 1 else index
        for index, extent, count in zip(inner[generic.rank :], window, parts, strict=True)
    ]
    body = generic.body_at([*inner[: generic.rank], *terms])
    partial = replace(generic, shape=counts + generic.shape, window=window, body=body).build()
    return reduce("add", generic.shape, counts, lambda at, part: partial[*part, *at])
