"""Split-K: shares a matrix product's reduction among blocks, where its tiles are too few."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects.algorithms import winograd
from stepwell.dialects.builtin import FLOAT32, Shape, before, erase_unused
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import ceil_div
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Generic, reduce
from stepwell.dialects.targets.device import Gpu
from stepwell.dialects.views.contraction import Contraction
from stepwell.passes.algorithm import Algorithm, without_algorithm
from stepwell.passes.base import Pass
from stepwell.passes.cuda.gemm import Gemm
from stepwell.passes.cuda.schedule.gemm_cost import GemmSize, best_cycles, streaming_cycles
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
            chosen, layer = Algorithm.of(generic), without_algorithm(generic)
            gemm = None if op.result in constants else splittable(layer)
            parts = _best_split(layer, gemm, gpu, chosen.split if chosen else 0) if gemm else ()
            if math.prod(parts) > 1 or chosen:
                with before(op):
                    replace_result(
                        op, _split(layer, parts) if math.prod(parts) > 1 else layer.build()
                    )
        erase_unused(main.block)


def splittable(generic: Generic) -> Gemm | None:
    plain = Contraction.of(generic) and winograd.ATTRIBUTE not in generic.attributes
    gemm = Gemm.planned_for(generic) if plain else None
    return gemm if gemm and gemm.is_worth_tiling and not gemm.limits else None


def _best_split(generic: Generic, gemm: Gemm, gpu: Gpu, wanted: int) -> Shape:
    """Into `wanted` parts or as near as can be, unless that is 0."""

    def cost(parts: Shape) -> tuple[int, float]:
        return abs(math.prod(parts) - wanted) if wanted else 0, _cycles(gemm, parts, gpu)

    return min(splits(generic.window, gemm.step_length), key=cost)


def splits(window: Shape, step_length: int) -> Iterator[Shape]:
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
    return best_cycles(GemmSize(*sides, ceil_div(gemm.steps, total), gemm.is_integer), gpu) + adding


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
