"""Notes which fast paths take kernels with open extents, and why other kernels are declined."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

from stepwell.dialects.extents import is_open
from stepwell.passes.cpu.emit import emit_kernels
from stepwell.passes.cpu.emit.register_tile import is_transposed
from stepwell.passes.cpu.schedule import choose_schedules


def _is_depthwise(nest, tile):
    return nest.product and all(tile.column_loop in each.loops for each in nest.term_accesses)


_TILES = {
    "product": lambda nest, tile: nest.product and tile.rows > 1,
    "dot product": lambda nest, tile: tile.is_dot_product,
    "depthwise": lambda nest, tile: len(nest.reduced) > 1 and _is_depthwise(nest, tile),
    "integer": lambda nest, tile: nest.integer_operands,
    "transposing": lambda nest, tile: any(is_transposed(a, tile) for a in nest.result_accesses),
}
FAST_PATHS = {f"open {name} tile" for name in _TILES}
FAST_PATHS |= {"open Winograd", "open chain", "open attention"}
FAST_PATHS |= {"open panels", "open widened panels", "open online softmax"}


@dataclass
class Seen:
    fired: set = field(default_factory=set)
    declined: set = field(default_factory=set)

    def tiles(self, evaluator, nest, schedule, *_):
        if is_open(*nest.extents):
            self.fired |= {f"open {n} tile" for n, f in _TILES.items() if f(nest, schedule.tile)}

    def winograd(self, evaluator, kernel, *_):
        self.fired |= {"open Winograd"} if is_open(*kernel.epilogue.extents) else set()

    def chain(self, evaluator, chain, _):
        if any(is_open(*stage.nest.extents) for stage in chain.stages):
            self.fired.add("open attention" if chain.has_products else "open chain")

    def panels(self, evaluator, product, *_):
        if is_open(product.rows):
            self.fired.add("open widened panels" if product.is_widened else "open panels")

    def attention(self, *_):
        self.fired.add("open online softmax")

    def decline(self, op, why):
        self.declined.add(why)


@contextlib.contextmanager
def watching():
    seen = Seen()
    with (
        _noting(emit_kernels, "NestEmitter", seen.tiles),
        _noting(emit_kernels, "WinogradEmitter", seen.winograd),
        _noting(emit_kernels, "emit_chain", seen.chain),
        _noting(emit_kernels, "PanelEmitter", seen.panels),
        _noting(emit_kernels, "emit_attention", seen.attention),
        _noting(choose_schedules, "decline", seen.decline),
    ):
        yield seen


def _noting(module, name, note):
    original = getattr(module, name)

    def noted(*arguments):
        note(*arguments)
        return original(*arguments)

    return mock.patch.object(module, name, noted)
