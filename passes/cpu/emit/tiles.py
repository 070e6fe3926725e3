"""The emitter for contractions, reductions and maps: loops around one register tile."""

import math
from collections.abc import Callable, Sequence

from stepwell.dialects.ir.affine import Affine, ceil_div, delinearize, linearize
from stepwell.dialects.ir.layout import row_major_strides
from stepwell.passes.cpu.emit.prefetch_rows import prefetch_data, prefetch_results
from stepwell.passes.cpu.emit.register_tile import TileEmitter
from stepwell.passes.cpu.schedules import TileSchedule
from stepwell.passes.nests.accumulate import Prefetch
from stepwell.passes.nests.evaluator import Evaluator, Lanes
from stepwell.passes.nests.loop_space import Guard
from stepwell.passes.nests.nest import Nest


class NestEmitter:
    """A last tile that would overhang is moved back to overlap its neighbour.

    That needs no remainder code, and is safe because no kernel reads what it writes.
    """

    def __init__(
        self, evaluator: Evaluator, nest: Nest, schedule: TileSchedule, fixed: Sequence[Affine] = ()
    ) -> None:
        self._origin = Lanes.origin(nest, fixed).point
        self._evaluator, self._builder = evaluator, evaluator.builder
        self._nest, self._schedule, self._tile = nest, schedule, schedule.tile
        row_tiles = ceil_div(nest.count(self._tile.row_loops), self._tile.rows)
        self._row_counts = [*self._nest.extents_of(schedule.sweep_loops), row_tiles]
        column_tiles = ceil_div(nest.extents[self._tile.column_loop], self._tile.columns)
        self._panel_counts = (*nest.extents_of(schedule.inner_loops), column_tiles)

    def emit(self) -> None:
        schedule = self._schedule
        blocks = [ceil_div(math.prod(self._row_counts), schedule.row_block)]
        counts = [
            *self._nest.extents_of(schedule.outer_loops),
            *(self._row_counts if schedule.row_block == 1 else blocks),
            *self._panel_counts,
        ]
        shared = 0
        while shared < len(counts) and math.prod(counts[:shared]) < schedule.items:
            shared += 1

        def item(number: Affine) -> None:
            self._nested(delinearize(number, counts[:shared]), counts[shared:], self._panel)

        self._builder.for_(math.prod(counts[:shared]), item, parallel=True)

    def _nested(
        self, known: list[Affine], counts: Sequence[int], body: Callable[[list[Affine]], None]
    ) -> None:
        if not counts:
            return body(known)
        return self._builder.for_(counts[0], lambda n: self._nested([*known, n], counts[1:], body))

    def _panel(self, counters: list[Affine]) -> None:
        """One tile of columns, for one block of rows."""
        schedule, tile, extents = self._schedule, self._tile, self._nest.extents
        *counters, column_tile = counters
        outer, inner = len(schedule.outer_loops), len(counters) - len(schedule.inner_loops)
        named = zip(
            schedule.outer_loops + schedule.inner_loops,
            counters[:outer] + counters[inner:],
            strict=True,
        )
        at, last_start = dict(named), extents[tile.column_loop] - tile.columns
        at[tile.column_loop] = self._builder.at_most(column_tile * tile.columns, last_start)
        origin = Lanes(self._origin, tile.vector_loop, tile.width).at(at)
        guards, block = self._nest.guards, counters[outer:inner]
        if schedule.prefetch_results and schedule.row_block == 1:
            self._prefetch_next_rows(
                self._row_points(origin, block), [*counters[inner:], column_tile]
            )
        if (short := self._short_last_panel()) is None:
            return self._rows(origin, block, tile.columns, guards)
        guard, loop = short
        last, others = extents[loop] - 1, tuple(each for each in guards if each != guard)
        tail = guard.extent - last * tile.columns
        return self._builder.if_(
            [self._builder.within(origin.point[loop], last)],
            lambda: self._rows(origin, block, tile.columns, others),
            lambda: self._rows(origin.at({loop: Affine.of(last)}), block, tail, others),
        )

    def _short_last_panel(self) -> tuple[Guard, int] | None:
        """The guard that only shortens the last packed panel, and the loop over the panels."""
        tile = self._tile
        if tile.columns == self._nest.extents[tile.column_loop]:
            for guard in self._nest.guards:
                for loop in self._schedule.outer_loops + self._schedule.inner_loops:
                    terms = {(loop, tile.columns), (tile.column_loop, 1)}
                    if set(guard.index.terms) == terms and not guard.index.constant:
                        return guard, loop
        return None

    def _rows(
        self, origin: Lanes, block: list[Affine], columns: int, guards: Sequence[Guard]
    ) -> None:
        size, total = self._schedule.row_block, math.prod(self._row_counts)
        emitter = TileEmitter(self._evaluator, self._nest, self._schedule, columns, guards)
        if size == 1:
            return emitter.emit(self._row_points(origin, block), self._prefetch(Affine()))

        def row_tile(turn: Affine) -> None:
            counters = delinearize(block[0] * size + turn, self._row_counts)
            rows = self._row_points(origin, counters)
            if self._schedule.prefetch_results:
                prefetch_results(self._builder, self._nest, self._tile, rows)
            emitter.emit(rows, self._prefetch(turn))

        return self._builder.for_(self._builder.at_most(total - block[0] * size, size), row_tile)

    def _row_points(self, origin: Lanes, counters: list[Affine]) -> list[Lanes]:
        *sweep, row_tile = counters
        loops, rows = self._tile.row_loops, self._tile.rows
        swept = origin.at(dict(zip(self._schedule.sweep_loops, sweep, strict=True)))
        first = self._builder.at_most(row_tile * rows, self._nest.count(loops) - rows)
        points = (delinearize(first + row, self._nest.extents_of(loops)) for row in range(rows))
        return [swept.at(dict(zip(loops, point, strict=True))) for point in points]

    def _prefetch_next_rows(self, rows: list[Lanes], panel: list[Affine]) -> None:
        turn = linearize(panel, row_major_strides(self._panel_counts))
        prefetch_results(self._builder, self._nest, self._tile, rows, ahead=True)
        prefetch_data(
            self._builder, self._nest, self._tile, rows, turn, math.prod(self._panel_counts)
        )

    def _prefetch(self, turn: Affine) -> Prefetch | None:
        if not self._schedule.prefetch_weights:
            return None
        weights = next(a for a in self._nest.term_accesses if self._tile.column_loop in a.loops)
        return Prefetch(weights, turn, self._schedule.row_block)
