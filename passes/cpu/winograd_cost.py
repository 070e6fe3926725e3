"""The default choice between the direct algorithm and each Winograd tile, by estimated cycles."""

import math

from mlir import ir

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.machine import Machine
from stepwell.dialects.window import ceil_div
from stepwell.dialects.winograd import TILES, ConvolutionShape, WinogradLayer

_FMAS_PER_CYCLE = 2
_TRANSFORM_CYCLES = {2: 1.6, 4: 2.0, 6: 2.4}  # for one vector at one point of a tile
_MEMORY_BYTES_PER_CYCLE = 8  # a model's weights are evicted between runs
_COPIED_BYTES_PER_CYCLE = 4
_LARGEST_CHUNK = 128
_REQUIRED_GAIN = 1.1  # Winograd rounds more, so a tie goes to the direct algorithm


def choose_algorithm(
    shape: ConvolutionShape, module: ir.Module, is_copied: bool = False
) -> WinogradLayer | None:
    """The best Winograd layer, or None for the direct algorithm. Threads play no part.

    `is_copied` says that Winograd, and only it, would need a copy of the image.
    """
    machine = Machine.of(module)
    layers = [layer_with_tile(shape, tile, module) for tile in TILES]
    best = min(layers, key=lambda layer: _winograd_cycles(layer, machine))
    image_bytes = shape.batch * shape.height * shape.width * shape.channels * FLOAT32.itemsize
    copying = is_copied * image_bytes / _COPIED_BYTES_PER_CYCLE
    wins = (_winograd_cycles(best, machine) + copying) * _REQUIRED_GAIN < _direct_cycles(
        shape, machine
    )
    return best if wins else None


def layer_with_tile(shape: ConvolutionShape, tile: int, module: ir.Module) -> WinogradLayer:
    """The widest panel that wastes no vector, and chunks that are all of one size."""
    machine = Machine.of(module)
    lanes = machine.lanes(FLOAT32)
    vectors = ceil_div(shape.features, lanes)
    panel = lanes * max(n for n in range(1, machine.vector_registers // 8 + 1) if vectors % n == 0)
    even = [n for n in range(panel, _LARGEST_CHUNK + 1, panel) if shape.features % n == 0]
    return WinogradLayer(tile, **vars(shape), chunk=max(even, default=vectors * lanes), panel=panel)


def _direct_cycles(shape: ConvolutionShape, machine: Machine) -> float:
    return _product_cycles(shape.batch * shape.height * shape.width, 9, shape, machine)


def _winograd_cycles(layer: WinogradLayer, machine: Machine) -> float:
    tiles, points, lanes = math.prod(layer.grid), layer.span**2, machine.lanes(FLOAT32)
    vectors = ceil_div(layer.channels, lanes) + ceil_div(layer.features, lanes)
    transforming = tiles * points * vectors * _TRANSFORM_CYCLES[layer.tile]
    return transforming + _product_cycles(tiles, points, layer, machine)


def _product_cycles(
    rows: int, matrices: int, shape: ConvolutionShape | WinogradLayer, machine: Machine
) -> float:
    """`matrices` products of `rows` x channels x features. Prefetch hides most of one cost."""
    steps = matrices * shape.channels * ceil_div(shape.features, machine.lanes(FLOAT32))
    computing = rows * steps / _FMAS_PER_CYCLE
    fetching = steps * machine.vector_bytes / _MEMORY_BYTES_PER_CYCLE
    return max(computing, fetching) + 0.25 * min(computing, fetching)
