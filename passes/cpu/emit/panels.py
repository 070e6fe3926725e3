"""The emitter for a matrix product with narrow weights, or with any number of rows."""

from collections.abc import Sequence

from mlir import ir

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.extents import is_open, least, most
from stepwell.dialects.ir.affine import Affine, ceil_div, delinearize
from stepwell.dialects.targets.machine import Machine
from stepwell.passes.cpu.emit.panel_tiles import Fetch, PanelTiles
from stepwell.passes.cpu.emit.prefetch_rows import prefetch_results
from stepwell.passes.cpu.emit.register_tile import TileEmitter
from stepwell.passes.cpu.emit.row_tiles import RowTiles
from stepwell.passes.cpu.schedules import PanelSchedule, RegisterTile
from stepwell.passes.nests.evaluator import Evaluator, Lanes
from stepwell.passes.nests.matrix_product import MatrixProduct


class PanelEmitter:
    """Each weight comes from memory once for a block of rows, and the rows decide how.

    One row takes several panels side by side, so that its sums do not wait for each other. A few
    rows widen the weights in registers. More share a panel that is widened into the cache.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        product: MatrixProduct,
        schedule: PanelSchedule,
        machine: Machine,
    ) -> None:
        self._evaluator, self._builder = evaluator, evaluator.builder
        self._product, self._nest, self._schedule = product, product.nest, schedule
        self._tiles = PanelTiles(evaluator, product, schedule.unroll, machine)
        self._rows = RowTiles(product.rows, schedule.rows, is_product=True)
        self._blocks = ceil_div(self._rows.count, schedule.row_block)
        column, lanes = product.column_loop, machine.lanes(FLOAT32)
        self._tile = RegisterTile(column, lanes, column, product.width, product.row_loops, 1)

    def emit(self) -> None:
        builder, product, rows = self._builder, self._product, self._product.rows
        groups = ceil_div(product.panels, self._schedule.group)
        several = least(1, most(0, rows - 1))
        items = (least(1, rows) - several) * groups + several * self._blocks * product.panels

        def item(number: Affine) -> None:
            builder.if_(
                [self._has_at_most(1)],
                lambda: self._one_row(number),
                lambda: self._panel(*delinearize(number, [self._blocks, product.panels])),
            )

        builder.for_(items, item, self._schedule.parallel)

    def _has_at_most(self, count: int) -> ir.Value | bool:
        return self._builder.within(Affine.of(self._product.rows), count + 1)

    def _one_row(self, number: Affine) -> None:
        group, last = self._schedule.group, self._product.panels - 1
        panels = (self._builder.at_most(number * group + n, last) for n in range(group))
        self._register_tile([self._point(Affine(), panel) for panel in panels], Fetch(group))

    def _panel(self, block: Affine, panel: Affine) -> None:
        rows, few = self._product.rows, self._rows.short_height

        def few_rows() -> None:
            count = few if is_open(rows) else rows
            numbers = (self._builder.at_most(Affine.of(n), rows - 1) for n in range(count))
            self._register_tile([self._point(row, panel) for row in numbers], Fetch(ahead=2))

        is_few = self._product.is_widened and self._has_at_most(few)
        self._builder.if_([is_few], few_rows, lambda: self._many_rows(block, panel))

    def _many_rows(self, block: Affine, panel: Affine) -> None:
        builder, total = self._builder, self._rows.count
        size = ceil_div(total, most(1, self._blocks))

        def one_turn(turn: Affine) -> None:
            def tile(rows: list[Affine]) -> None:
                points = [self._point(row, panel) for row in rows]
                prefetch_results(builder, self._nest, self._tile, points)
                self._register_tile(points, Fetch(1, turn, most(1, size)), is_staged=True)

            self._rows.emit(builder, block * size + turn, tile)

        self._tiles.stage(self._point(Affine(), panel))
        builder.for_(builder.at_most(total - block * size, size), one_turn)

    def _point(self, row: Affine, panel: Affine) -> Lanes:
        product, tile = self._product, self._tile
        place = delinearize(row, self._nest.extents_of(product.row_loops))
        origin = Lanes(Lanes.origin(self._nest).point, tile.column_loop, tile.width)
        return origin.at(
            dict(zip(product.row_loops, place, strict=True)) | {product.panel_loop: panel}
        )

    def _register_tile(self, rows: Sequence[Lanes], fetch: Fetch, is_staged: bool = False) -> None:
        tile, nest = self._tile, self._nest
        emitter = TileEmitter(self._evaluator, nest, tile, tile.columns, nest.guards)
        emitter.emit(rows, lambda slots: self._tiles.sums(slots, fetch, is_staged))
