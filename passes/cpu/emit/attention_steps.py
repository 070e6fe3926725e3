"""Attention for a few queries, as in decoding, with vectors along each key and value.

Every query of a group of heads takes a block of keys in turn, so the cache is read once.
"""

from collections.abc import Sequence

from mlir import ir

from stepwell.dialects.algorithms.attention import as_stored
from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.ir.affine import Affine, ceil_div, delinearize
from stepwell.dialects.ir.vector import Values, width_of
from stepwell.dialects.linalg import Reduction
from stepwell.dialects.scalar import Const
from stepwell.dialects.targets.machine import CACHE_LINE
from stepwell.passes.cpu.emit.online_softmax import LOWEST, SUM, ZERO, OnlineSoftmax
from stepwell.passes.cpu.schedules import AttentionSchedule
from stepwell.passes.nests.attention_reader import AttentionKernel
from stepwell.passes.nests.evaluator import Evaluator, Lanes
from stepwell.passes.nests.nest import Access

_MAXIMUM = Reduction.of("max", FLOAT32)
_MOST_VECTORS = 8  # of a value, summed at once
_LINE = CACHE_LINE // FLOAT32.itemsize


class FewRows:
    """Its buffers have a part for each query: fewer rows than a block, of each head of a group."""

    def __init__(
        self, evaluator: Evaluator, kernel: AttentionKernel, schedule: AttentionSchedule, lanes: int
    ) -> None:
        self._evaluator, self._builder = evaluator, evaluator.builder
        self._kernel, self._block, self._lanes = kernel, schedule.few_keys, lanes
        self._softmax, self._group = OnlineSoftmax(evaluator, kernel, self._block), kernel.group
        self._queries, self._weighted, self._peaks, self._totals = (
            self._builder.allocate(self._group * schedule.rows * count, FLOAT32)
            for count in (kernel.depth, kernel.features, 1, lanes)
        )
        self._scores = self._builder.allocate(self._block + lanes, FLOAT32)

    def emit(self, outer: Sequence[Affine]) -> None:
        """`outer` has the group's first head."""
        builder, kernel = self._builder, self._kernel
        origin = Lanes((*outer, Affine(), Affine(), Affine()), kernel.lane_loop, self._lanes)
        queries = kernel.rows * self._group

        def place(query: Affine) -> Lanes:
            row, head = delinearize(query, [kernel.rows, self._group])
            at = origin.at({kernel.row_loop: row})
            return at.advanced(kernel.row_loop - 1, head) if self._group > 1 else at

        def block(first: Affine, count: Affine) -> None:
            builder.for_(
                queries, lambda n: self._step(n, place(n).at({kernel.key_loop: first}), count)
            )

        builder.for_(queries, lambda query: self._begin(query, place(query)))
        self._softmax.for_blocks(block)
        builder.for_(queries, lambda query: self._finish(query, place(query)))

    def _along(self, at: Lanes, start: Affine | int) -> Lanes:
        return at.at({self._kernel.lane_loop: Affine.of(start)})

    def _begin(self, query: Affine, at: Lanes) -> None:
        builder, kernel, lanes = self._builder, self._kernel, self._lanes
        zeros = builder.constant(ZERO, lanes)

        def copy(number: Affine) -> None:
            vector = self._evaluator.evaluate(kernel.query, self._along(at, number * lanes))
            builder.store(vector, self._queries, query * kernel.depth + number * lanes)

        builder.for_(kernel.depth // lanes, copy)
        first = query * kernel.features
        builder.for_(
            kernel.features // lanes,
            lambda n: builder.store(zeros, self._weighted, first + n * lanes),
        )
        builder.store(builder.constant(LOWEST), self._peaks, query)
        builder.store(zeros, self._totals, query * lanes)

    def _finish(self, query: Affine, at: Lanes) -> None:
        builder, features, lanes = self._builder, self._kernel.features, self._lanes
        total = self._evaluator.across_lanes(SUM, builder.load(self._totals, query * lanes, lanes))

        def vector(number: Affine) -> None:
            weighted = builder.load(self._weighted, query * features + number * lanes, lanes)
            self._softmax.store(
                self._softmax.finish(weighted, total), self._along(at, number * lanes)
            )

        builder.for_(features // lanes, vector)

    def _step(self, query: Affine, at: Lanes, count: Affine) -> None:
        kernel, old_peak = self._kernel, self._builder.load(self._peaks, query)

        def visible() -> None:
            peak = self._score(query, at, count, old_peak)
            fading = self._builder.broadcast(self._softmax.fading(old_peak, peak), self._lanes)
            self._builder.store(peak, self._peaks, query)
            self._add_to(self._totals, query * self._lanes, fading, self._powers(count, peak))
            most = _MOST_VECTORS * self._lanes
            for first in range(0, kernel.features, most):
                starts = range(first, min(kernel.features, first + most), self._lanes)
                self._weigh(query, at, count, starts, fading)

        self._softmax.unless_hidden(
            count, lambda key: [(at.advanced(kernel.key_loop, key).narrowed(1), old_peak)], visible
        )

    def _add_to(self, buffer: ir.Value, place: Affine, fading: ir.Value, vector: ir.Value) -> None:
        builder = self._builder
        earlier = builder.load(buffer, place, self._lanes)
        builder.store(builder.multiply_add(earlier, fading, vector), buffer, place)

    def _score(self, query: Affine, at: Lanes, count: Affine, old_peak: ir.Value) -> ir.Value:
        """A vector of keys at a time, and the rest one by one. The result is the new peak."""
        builder, kernel, lanes = self._builder, self._kernel, self._lanes

        def some(first: Affine, peak: ir.Value) -> Values:
            keys = Lanes(at.advanced(kernel.key_loop, first).point, kernel.key_loop, width_of(peak))
            scores = self._softmax.score(self._products(query, keys), keys)
            builder.store(scores, self._scores, first)
            return [self._softmax.larger(peak, scores)]

        whole, start = count // lanes, [builder.broadcast(old_peak, lanes)]
        (peaks,) = builder.fold(whole, start, lambda n, peak: some(n * lanes, *peak))
        start = [self._evaluator.across_lanes(_MAXIMUM, peaks)]
        (peak,) = builder.fold(count % lanes, start, lambda n, peak: some(whole * lanes + n, *peak))
        builder.store(builder.constant(Const(-float("inf"), FLOAT32), lanes), self._scores, count)
        return peak

    def _products(self, query: Affine, keys: Lanes) -> ir.Value:
        builder, kernel, lanes = self._builder, self._kernel, self._lanes
        along = Lanes(keys.point, kernel.lane_loop, lanes)

        def step(number: Affine, totals: Values) -> Values:
            vector = builder.load(self._queries, query * kernel.depth + number * lanes, lanes)
            points = (
                self._along(along, number * lanes).advanced(keys.loop, n) for n in range(keys.width)
            )
            parts = (self._evaluator.evaluate(kernel.key, point) for point in points)
            return [
                builder.multiply_add(k, vector, total)
                for k, total in zip(parts, totals, strict=True)
            ]

        totals = builder.fold(
            kernel.depth // lanes, [builder.constant(ZERO, lanes)] * keys.width, step
        )
        return self._evaluator.across_lanes(SUM, *totals) if keys.width == 1 else self._sums(totals)

    def _sums(self, vectors: Values) -> ir.Value:
        """Each vector's sum, in a lane of its own. Each round adds neighbouring lanes."""
        builder = self._builder
        while len(vectors) > 1:
            # Within four lanes, until those are done: x86 shuffles across them more slowly.
            run = 4 if 4 * len(vectors) > self._lanes else self._lanes
            unit = 1 if run == 4 else 4
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            masks = [_alternate(self._lanes, run, unit, odd) for odd in (0, 1)]
            vectors = [
                builder.op("arith.addf", *(builder.shuffle(a, b, m) for m in masks))
                for a, b in pairs
            ]
        return vectors[0]

    def _powers(self, count: Affine, peak: ir.Value) -> ir.Value:
        """They take the scores' place. The result is their sum, by lanes."""
        builder, lanes = self._builder, self._lanes

        def vector(number: Affine, total: Values) -> Values:
            powers = self._softmax.power(builder.load(self._scores, number * lanes, lanes), peak)
            builder.store(powers, self._scores, number * lanes)
            return [builder.op("arith.addf", *total, powers)]

        return builder.fold((count + lanes - 1) // lanes, [builder.constant(ZERO, lanes)], vector)[
            0
        ]

    def _weigh(
        self, query: Affine, at: Lanes, count: Affine, starts: range, fading: ir.Value
    ) -> None:
        builder, kernel, lanes = self._builder, self._kernel, self._lanes
        head = query % self._group

        def step(key: Affine, totals: Values) -> Values:
            point = at.advanced(kernel.key_loop, key)
            if starts[0] == 0:
                self._prefetch(point.advanced(kernel.key_loop, self._block), head)
            power = builder.broadcast(builder.load(self._scores, key), lanes)
            parts = (self._evaluator.evaluate(kernel.value, self._along(point, n)) for n in starts)
            return [
                builder.multiply_add(v, power, total)
                for v, total in zip(parts, totals, strict=True)
            ]

        totals = builder.fold(count, [builder.constant(ZERO, lanes)] * len(starts), step)
        for start, total in zip(starts, totals, strict=True):
            self._add_to(self._weighted, query * kernel.features + start, fading, total)

    def _prefetch(self, at: Lanes, head: Affine) -> None:
        """The heads of a group share the fetching of a key and a value of the next block."""
        kernel = self._kernel
        for element, length in (kernel.key, kernel.depth), (kernel.value, kernel.features):
            access = as_stored(element)
            assert isinstance(access, Access)
            share = ceil_div(length, _LINE * self._group) * _LINE
            for start in range(0, share, _LINE):
                offset = access.offset.substitute(self._along(at, head * share + start).point)
                self._builder.prefetch(access.buffer.memory, offset)


def _alternate(lanes: int, run: int, unit: int, odd: int) -> list[int]:
    """In each `run` of lanes, every other `unit` of one vector, and then of a second."""
    return [
        source + start + first + n
        for start in range(0, lanes, run)
        for source in (0, lanes)
        for first in range(odd * unit, run, 2 * unit)
        for n in range(unit)
    ]
