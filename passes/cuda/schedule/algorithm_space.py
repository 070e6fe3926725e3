"""The algorithms that the tuner may give a layer on a GPU."""

import math

from stepwell.dialects.algorithms.winograd import ConvolutionShape
from stepwell.dialects.linalg import Generic
from stepwell.dialects.targets.device import Gpu
from stepwell.passes.algorithm import Algorithm
from stepwell.passes.cuda.gemm import PIECES
from stepwell.passes.cuda.schedule.pack_operands import packed_piece
from stepwell.passes.cuda.schedule.split_reductions import splits, splittable
from stepwell.passes.cuda.schedule.winograd_cost import choose_algorithm, tiles_for
from stepwell.passes.space import Pick, Space


class GpuAlgorithms(Space[Algorithm]):
    def __init__(self, generic: Generic, shape: ConvolutionShape | None, gpu: Gpu) -> None:
        """`shape` is None for a layer that Winograd cannot take."""
        self._generic, self._gpu = generic, gpu
        self._tiles = tiles_for(shape, self._gpu) if shape else ()
        self._estimated = choose_algorithm(shape, gpu) if shape else None

    def draw(self, pick: Pick) -> Algorithm:
        if tile := pick("tile", (0, *self._tiles), self._estimated.tile if self._estimated else 0):
            return Algorithm(tile)
        gemm = splittable(self._generic)
        ways = splits(self._generic.window, PIECES * packed_piece(gemm, self._gpu)) if gemm else ()
        return Algorithm(split=pick("split", sorted({0, *map(math.prod, ways)}), 0))
