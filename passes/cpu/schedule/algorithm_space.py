"""The algorithms that the tuner may give a layer on a CPU."""

import functools

from mlir import ir

from stepwell.dialects.algorithms.winograd import ConvolutionShape
from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.targets.machine import Machine
from stepwell.dialects.views.contraction import Contraction
from stepwell.passes.algorithm import Algorithm
from stepwell.passes.cpu.schedule.narrow_weights import narrow_matrix
from stepwell.passes.cpu.schedule.pack_weights import constant_operand, default_panel
from stepwell.passes.cpu.schedule.winograd_cost import choose_algorithm, layer_with_tile
from stepwell.passes.space import Pick, Space
from stepwell.runtime.memory import round_up

_PANEL_VECTORS = (1, 2, 3, 4, 6, 8)
_LARGEST_CHUNK = 512
_MOST_PADDING = 1.15  # Winograd multiplies whole panels, real features or not


class CpuAlgorithms(Space[Algorithm]):
    def __init__(
        self,
        contraction: Contraction,
        constants: set[ir.Value],
        shape: ConvolutionShape | None,
        machine: Machine,
    ) -> None:
        """`shape` is None for a layer that Winograd cannot take."""
        self._generic, self._weights = contraction.generic, constant_operand(contraction, constants)
        if self._weights and narrow_matrix(contraction, self._weights, machine):
            self._weights = None  # its panels are as wide as the registers allow
        self._shape, self._machine = shape, machine
        self._estimated = choose_algorithm(shape, machine) if shape else None

    def draw(self, pick: Pick) -> Algorithm:
        usual = self._estimated.tile if self._estimated else 0
        tile = pick("tile", (0, *self._shape.tiles) if self._shape else (0,), usual)
        if tile and self._shape:
            return self._winograd(pick, self._shape, tile)
        return Algorithm(panel=pick("panel", *self._direct_panels))

    @functools.cached_property
    def _direct_panels(self) -> tuple[list[int], int]:
        """The options, and the default. A layer that is not cut into panels has only 0."""
        found = self._weights and default_panel(self._generic, self._weights, self._machine)
        if not found:
            return [0], 0
        lanes = self._machine.lanes(self._generic.body.dtype)
        wider = [lanes * n for n in _PANEL_VECTORS if lanes * n < found.extent + lanes]
        return sorted({found.width, *wider}), found.width

    def _winograd(self, pick: Pick, shape: ConvolutionShape, tile: int) -> Algorithm:
        usual, lanes = layer_with_tile(shape, tile, self._machine), self._machine.lanes(FLOAT32)
        most = round_up(shape.features, lanes) * _MOST_PADDING
        widths = [lanes * n for n in _PANEL_VECTORS if 4 * n <= self._machine.vector_registers]
        panels = [width for width in widths if round_up(shape.features, width) <= most]
        panel = pick("panel", sorted({*panels, usual.panel}), usual.panel)
        whole = round_up(shape.features, panel)
        # Chunks are all of one size, so either they divide the features or there is one.
        chunks = [n for n in range(panel, _LARGEST_CHUNK + 1, panel) if shape.features % n == 0]
        return Algorithm(tile, panel, pick("chunk", chunks or [whole], usual.chunk))
