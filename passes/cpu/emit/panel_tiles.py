"""The inner loops of a matrix product: a register tile's sums, and the widening of its weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import FLOAT32, INT16, INT32, create
from stepwell.dialects.extents import Extent
from stepwell.dialects.ir.affine import Affine, ceil_div
from stepwell.dialects.ir.vector import Values, lanes_type
from stepwell.dialects.scalar import Const, Expr
from stepwell.dialects.targets.machine import CACHE_LINE, Machine
from stepwell.passes.cpu.dot_instructions import pair_instruction
from stepwell.passes.nests.accumulate import LONGEST_PLAIN_SUM, fold_in_runs
from stepwell.passes.nests.evaluator import Evaluator, Lanes
from stepwell.passes.nests.matrix_product import PAIR, MatrixProduct
from stepwell.passes.nests.nest import Access, accesses

_UNROLLED_PAIRS = 4

Weights = Callable[[Lanes], ir.Value]
"""A vector of them, or of pairs of them, at a point."""


@dataclass(frozen=True)
class Fetch:
    """A tile's part in fetching the panel that lies `ahead`, which `turns` tiles share."""

    ahead: int
    turn: Affine | int = 0
    turns: Extent = 1


class PanelTiles:
    def __init__(
        self, evaluator: Evaluator, product: MatrixProduct, unroll: int, machine: Machine
    ) -> None:
        self._evaluator, self._builder = evaluator, evaluator.builder
        self._product, self._unroll, self._lanes = product, unroll, machine.lanes(FLOAT32)
        self._step, dtype = (PAIR, INT16) if product.scaling else (1, FLOAT32)
        self._dot = pair_instruction(machine) if product.scaling else None
        size = product.depth * product.width
        self._stage = self._builder.allocate(size, dtype) if product.is_widened else None

    def stage(self, panel: Lanes) -> None:
        """Widen a whole panel once, for tiles that then read it from the cache."""
        product, period = self._product, max(self._product.period, self._step)

        def some_steps(first: Affine, count: int) -> None:
            for step in range(0, count, self._step):
                for column in range(0, product.width, self._lanes):
                    at = self._at(panel.advanced(product.column_loop, column), first + step)
                    self._builder.store(self._widened(at), self._stage, self._place(at))

        if self._stage is not None:
            count, rest = divmod(product.depth, period)
            self._builder.for_(count, lambda number: some_steps(number * period, period))
            some_steps(Affine.of(count * period), rest)

    def sums(self, slots: Sequence[Lanes], fetch: Fetch, is_staged: bool) -> Values:
        is_staged = is_staged and self._stage is not None
        weights, period = (self._staged, 1) if is_staged else (self._widened, self._product.period)
        if self._product.scaling:
            return self._integer_sums(slots, weights, fetch, max(period, PAIR * _UNROLLED_PAIRS))
        return self._float_sums(slots, weights, fetch, math.lcm(period, self._unroll))

    def _float_sums(
        self, slots: Sequence[Lanes], weights: Weights, fetch: Fetch, unroll: int
    ) -> Values:
        builder, product = self._builder, self._product
        count, rest = divmod(product.depth, unroll)

        def add(first: Affine, steps: int, totals: Values) -> Values:
            for step in range(steps):
                points = [self._at(slot, first + step) for slot in slots]
                totals = [
                    builder.multiply_add(
                        self._evaluator.evaluate(product.data, at), weights(at), total
                    )
                    for at, total in zip(points, totals, strict=True)
                ]
            return totals

        def iteration(number: Affine, totals: Values) -> Values:
            self._prefetch(slots, fetch, number, count)
            return add(number * unroll, unroll, totals)

        return add(Affine.of(count * unroll), rest, self._summed(count, unroll, slots, iteration))

    def _integer_sums(
        self, slots: Sequence[Lanes], weights: Weights, fetch: Fetch, unroll: int
    ) -> Values:
        builder, product, scaling = self._builder, self._product, self._product.scaling
        assert scaling is not None
        unroll, blocks = min(unroll, scaling.block), product.depth // scaling.block
        zeros, steps = (
            [builder.constant(Const(0, INT32), self._lanes)] * len(slots),
            scaling.block // unroll,
        )

        def one_block(block: Affine, totals: Values) -> Values:
            def iteration(number: Affine, dots: Values) -> Values:
                self._prefetch(slots, fetch, block * steps + number, blocks * steps, is_dense=True)
                for step in range(0, unroll, PAIR):
                    depth = block * scaling.block + number * unroll + step
                    pairs = zip(slots, dots, strict=True)
                    dots = [self._dot_added(self._at(s, depth), weights, d) for s, d in pairs]
                return dots

            self._prefetch(slots, fetch, block, blocks, is_dense=False)
            rows = zip(slots, builder.fold(steps, zeros, iteration), totals, strict=True)
            return [self._scaled(self._at(s, block * scaling.block), d, t) for s, d, t in rows]

        return self._summed(blocks, 1, slots, one_block)

    def _dot_added(self, at: Lanes, weights: Weights, total: ir.Value) -> ir.Value:
        assert self._dot is not None
        data = self._product.data
        pair = self._dot.load_data(
            self._builder, data.buffer.memory, data.offset.substitute(at.point)
        )
        return self._dot.add(self._builder, total, pair, weights(at))

    def _scaled(self, at: Lanes, dots: ir.Value, total: ir.Value) -> ir.Value:
        builder, scaling = self._builder, self._product.scaling
        assert scaling is not None and self._dot is not None
        real = create("arith.sitofp", [dots], [lanes_type(FLOAT32, self._lanes)]).result
        by_row = builder.op("arith.mulf", real, self._evaluator.evaluate(scaling.data, at))
        by_row = builder.op("arith.negf", by_row) if self._dot.subtracts else by_row
        by_column = self._shared(scaling.weights, at, self._evaluator.evaluate)
        return builder.multiply_add(by_row, by_column, total)

    def _summed(
        self, count: int, terms: int, slots: Sequence[Lanes], iteration: Callable[..., Values]
    ) -> Values:
        builder = self._builder
        zeros = [builder.constant(Const(0, FLOAT32), self._lanes)] * len(slots)
        if count * terms <= LONGEST_PLAIN_SUM:
            return builder.fold(count, zeros, iteration)
        return fold_in_runs(
            builder,
            count,
            terms,
            zeros,
            iteration,
            zeros,
            lambda *pair: builder.op("arith.addf", *pair),
        )

    def _at(self, slot: Lanes, depth: Affine) -> Lanes:
        return slot.at({self._product.depth_loop: depth})

    def _shared(
        self, formula: Expr, at: Lanes, make: Callable[[Expr, Lanes], ir.Value]
    ) -> ir.Value:
        """Every row of a tile takes the same value."""
        product = self._product
        place = (at.point[n] for n in (product.panel_loop, product.column_loop, product.depth_loop))
        return self._builder.shared((formula, *place), lambda: make(formula, at))

    def _widened(self, at: Lanes) -> ir.Value:
        make = self._pairs if self._product.scaling else self._evaluator.evaluate
        return self._shared(self._product.weights, at, make)

    def _pairs(self, formula: Expr, at: Lanes) -> ir.Value:
        """Twice as many lanes: two steps of the depth for each column."""
        builder, width = self._builder, PAIR * self._lanes

        def load(access: Access) -> ir.Value:
            if self._product.is_paired(access):
                return builder.load(access.buffer.memory, access.offset.substitute(at.point), width)
            shared = self._evaluator.evaluate(access, at)
            return builder.shuffle(shared, shared, [lane // PAIR for lane in range(width)])

        given: dict[Expr, ir.Value] = {access: load(access) for access in accesses(formula)}
        return self._evaluator.evaluate(
            formula, Lanes(at.point, self._product.nest.spare, width), given
        )

    def _place(self, at: Lanes) -> Affine:
        product = self._product
        return (
            at.point[product.depth_loop] * product.width
            + at.point[product.column_loop] * self._step
        )

    def _staged(self, at: Lanes) -> ir.Value:
        return self._builder.load(self._stage, self._place(at), self._lanes * self._step)

    def _prefetch(
        self,
        slots: Sequence[Lanes],
        fetch: Fetch,
        number: Affine,
        count: int,
        is_dense: bool | None = None,
    ) -> None:
        """A share of each stream, in iteration `number` of `count`. Sparse streams are scales."""
        product = self._product
        panels = dict.fromkeys(slot.point[product.panel_loop] for slot in slots)
        for access in product.streams:
            size, line = (
                access.offset.factor(product.panel_loop),
                CACHE_LINE // access.dtype.itemsize,
            )
            if is_dense not in (None, product.is_paired(access)) or 8 * size < count * line:
                continue
            share, step = ceil_div(size, fetch.turns), ceil_div(size, fetch.turns * count)
            for panel in panels:
                first = (panel + fetch.ahead) * size + access.offset.constant
                first += number * step + Affine.of(fetch.turn) * share
                for start in range(0, ceil_div(size, count), line):
                    self._builder.prefetch(access.buffer.memory, first + start)
