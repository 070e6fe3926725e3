"""The algorithms that the tuner may give a layer on a GPU."""

import math

from mlir import ir

from stepwell.dialects.device import Gpu
from stepwell.dialects.linalg import Generic
from stepwell.dialects.winograd import ConvolutionShape
from stepwell.passes.algorithm import Algorithm
from stepwell.passes.cuda.gemm import PIECES
from stepwell.passes.cuda.pack_operands import packed_piece
from stepwell.passes.cuda.split_reductions import splits, splittable
from stepwell.passes.cuda.winograd_cost import choose_algorithm, tiles_for
from stepwell.passes.space import Pick, Space


class GpuAlgorithms(Space[Algorithm]):
    def __init__(self, generic: Generic, shape: ConvolutionShape | None, module: ir.Module) -> None:
        """`shape` is None for a layer that Winograd cannot take."""
        self._generic, self._gpu = generic, Gpu.of(module)
        self._tiles = tiles_for(shape, self._gpu) if shape else ()
        self._estimated = choose_algorithm(shape, module) if shape else None

    def draw(self, pick: Pick) -> Algorithm:
        if tile := pick("tile", (0, *self._tiles), self._estimated.tile if self._estimated else 0):
            return Algorithm(tile)
        gemm = splittable(self._generic)
        ways = splits(self._generic.window, PIECES * packed_piece(gemm, self._gpu)) if gemm else ()
        return Algorithm(split=pick("split", sorted({0, *map(math.prod, ways)}), 0))
