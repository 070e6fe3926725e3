"""Attention for a block of queries, with vectors along those.

Keys and values are then only broadcast, so neither is packed, and no step crosses lanes.
"""

from collections.abc import Callable, Sequence

from mlir import ir

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.vector import Values
from stepwell.passes.cpu.emit.online_softmax import LOWEST, ZERO, OnlineSoftmax
from stepwell.passes.cpu.schedules import AttentionSchedule
from stepwell.passes.nests.attention_reader import AttentionKernel
from stepwell.passes.nests.evaluator import Evaluator, Lanes
from stepwell.runtime.memory import round_up

_UNROLL = 4


class RowBlock:
    """Each of its buffers has a line of `schedule.rows` for each depth, key or feature."""

    def __init__(
        self, evaluator: Evaluator, kernel: AttentionKernel, schedule: AttentionSchedule, lanes: int
    ) -> None:
        self._evaluator, self._builder = evaluator, evaluator.builder
        self._kernel, self._schedule, self._lanes = kernel, schedule, lanes
        self._softmax = OnlineSoftmax(evaluator, kernel, schedule.keys)
        self._starts = range(0, schedule.rows, lanes)
        lines = kernel.depth, round_up(schedule.keys, schedule.tile), kernel.features, 1, 1
        self._queries, self._scores, self._weighted, self._peaks, self._totals = (
            self._builder.allocate(count * schedule.rows, FLOAT32) for count in lines
        )

    def emit(self, outer: Sequence[Affine], first_row: Affine) -> None:
        builder, kernel = self._builder, self._kernel
        origin = Lanes((*outer, first_row, Affine(), Affine()), kernel.row_loop, self._lanes)
        self._by_squares(origin, kernel.depth, self._pack_queries)
        zeros, lowest = (
            [builder.constant(n, self._lanes)] * len(self._starts) for n in (ZERO, LOWEST)
        )
        builder.for_(kernel.features, lambda feature: self._write(self._weighted, feature, zeros))
        self._write(self._peaks, Affine(), lowest)
        self._write(self._totals, Affine(), zeros)
        self._softmax.for_blocks(
            lambda first, n: self._block(origin.at({kernel.key_loop: first}), n)
        )
        self._by_squares(origin, kernel.features, self._finish)

    def _read(self, buffer: ir.Value, line: Affine) -> Values:
        place = line * self._schedule.rows
        return [self._builder.load(buffer, place + start, self._lanes) for start in self._starts]

    def _write(self, buffer: ir.Value, line: Affine, vectors: Values) -> None:
        for start, vector in zip(self._starts, vectors, strict=True):
            self._builder.store(vector, buffer, line * self._schedule.rows + start)

    def _by_squares(
        self,
        origin: Lanes,
        length: int,
        square: Callable[[list[Lanes], list[Affine], Affine], None],
    ) -> None:
        """Give `square` some rows as vectors, the places of their transpose, and their start."""
        builder, kernel, lanes = self._builder, self._kernel, self._lanes

        def one(start: Affine, step: Affine) -> None:
            corner = Lanes(origin.advanced(kernel.row_loop, start).point, kernel.lane_loop, lanes)
            rows = [
                corner.at({kernel.lane_loop: step}).advanced(kernel.row_loop, n)
                for n in range(lanes)
            ]
            square(rows, [(step + n) * self._schedule.rows + start for n in range(lanes)], start)

        builder.for_(
            len(self._starts),
            lambda i: builder.for_(length // lanes, lambda j: one(i * lanes, j * lanes)),
        )

    def _pack_queries(self, rows: list[Lanes], places: list[Affine], _: Affine) -> None:
        vectors = [self._evaluator.evaluate(self._kernel.query, row) for row in rows]
        for vector, place in zip(self._builder.transposed(vectors), places, strict=True):
            self._builder.store(vector, self._queries, place)

    def _finish(self, rows: list[Lanes], places: list[Affine], start: Affine) -> None:
        builder, lanes = self._builder, self._lanes
        total = builder.load(self._totals, start, lanes)
        means = [
            self._softmax.finish(builder.load(self._weighted, n, lanes), total) for n in places
        ]
        for row, vector in zip(rows, builder.transposed(means), strict=True):
            self._softmax.store(vector, row)

    def _points(self, origin: Lanes, key: Affine) -> list[Lanes]:
        at = origin.advanced(self._kernel.key_loop, key)
        return [at.advanced(self._kernel.row_loop, start) for start in self._starts]

    def _block(self, origin: Lanes, count: Affine) -> None:
        builder, features, tile = self._builder, self._kernel.features, self._schedule.tile
        old_peaks = self._read(self._peaks, Affine())

        def visible() -> None:
            builder.for_((count + tile - 1) // tile, lambda n: self._products(origin, n * tile))
            fading = self._powers(origin, count, old_peaks)
            builder.for_(
                features // tile, lambda n: self._weigh(origin, count, n * tile, tile, fading)
            )
            if rest := features % tile:
                self._weigh(origin, count, Affine.of(features - rest), rest, fading)

        self._softmax.unless_hidden(
            count, lambda key: list(zip(self._points(origin, key), old_peaks, strict=True)), visible
        )

    def _added(self, totals: Values, scalars: Values, vectors: Values) -> Values:
        pairs = ((scalar, vector) for scalar in scalars for vector in vectors)
        return [
            self._builder.multiply_add(self._builder.broadcast(scalar, self._lanes), vector, total)
            for (scalar, vector), total in zip(pairs, totals, strict=True)
        ]

    def _zeros(self, lines: int) -> Values:
        return [self._builder.constant(ZERO, self._lanes)] * (lines * len(self._starts))

    def _lines(self, totals: Values) -> list[Values]:
        return [totals[n : n + len(self._starts)] for n in range(0, len(totals), len(self._starts))]

    def _products(self, origin: Lanes, first: Affine) -> None:
        """Keys past the end repeat the last."""
        builder, kernel, tile = self._builder, self._kernel, self._schedule.tile
        start = origin.point[kernel.key_loop] + first
        keys = [builder.at_most(start + n, kernel.keys - 1) for n in range(tile)]

        def iteration(number: Affine, totals: Values) -> Values:
            for step in (number * _UNROLL + n for n in range(_UNROLL)):
                points = (
                    origin.narrowed(1).at({kernel.key_loop: k, kernel.lane_loop: step})
                    for k in keys
                )
                vectors = self._read(self._queries, step)
                totals = self._added(
                    totals, [self._evaluator.evaluate(kernel.key, p) for p in points], vectors
                )
            return totals

        totals = builder.fold(kernel.depth // _UNROLL, self._zeros(tile), iteration)
        for number, line in enumerate(self._lines(totals)):
            self._write(self._scores, first + number, line)

    def _powers(self, origin: Lanes, count: Affine, old_peaks: Values) -> Values:
        """They take the products' place. The result is what earlier sums fade by."""
        builder, softmax = self._builder, self._softmax

        def score(key: Affine, peaks: Values) -> Values:
            scores = list(
                map(softmax.score, self._read(self._scores, key), self._points(origin, key))
            )
            self._write(self._scores, key, scores)
            return list(map(softmax.larger, peaks, scores))

        def power(key: Affine, totals: Values) -> Values:
            powers = list(map(softmax.power, self._read(self._scores, key), peaks))
            self._write(self._scores, key, powers)
            return [builder.op("arith.addf", *pair) for pair in zip(totals, powers, strict=True)]

        peaks = builder.fold(count, old_peaks, score)
        totals, fading = (
            builder.fold(count, self._zeros(1), power),
            list(map(softmax.fading, old_peaks, peaks)),
        )
        self._write(self._peaks, Affine(), peaks)
        self._add_to(self._totals, Affine(), fading, totals)
        return fading

    def _add_to(self, buffer: ir.Value, line: Affine, fading: Values, sums: Values) -> None:
        faded = map(self._builder.multiply_add, self._read(buffer, line), fading, sums)
        self._write(buffer, line, list(faded))

    def _weigh(
        self, origin: Lanes, count: Affine, first: Affine, tile: int, fading: Values
    ) -> None:
        kernel = self._kernel

        def step(key: Affine, totals: Values) -> Values:
            at, vectors = (
                origin.narrowed(1).advanced(kernel.key_loop, key),
                self._read(self._scores, key),
            )
            points = (at.at({kernel.lane_loop: first + n}) for n in range(tile))
            return self._added(
                totals, [self._evaluator.evaluate(kernel.value, p) for p in points], vectors
            )

        for number, line in enumerate(
            self._lines(self._builder.fold(count, self._zeros(tile), step))
        ):
            self._add_to(self._weighted, first + number, fading, line)
