"""The emitter for a Winograd layer: all three stages on one cache-sized block at a time."""

import math
from collections.abc import Callable, Sequence

from mlir import ir

from stepwell.dialects import affine
from stepwell.dialects.affine import Affine, delinearize
from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.layout import Strided
from stepwell.dialects.linalg import Point, Reduction
from stepwell.dialects.machine import CACHE_LINE, Machine, odd_lines
from stepwell.dialects.vector import Values
from stepwell.dialects.window import ceil_div
from stepwell.passes.cpu.schedule import WinogradSchedule
from stepwell.passes.nests.accumulate import Accumulator, Prefetch
from stepwell.passes.nests.evaluator import Evaluator, Lanes
from stepwell.passes.nests.nest import Access, Buffer, Nest, Reduced
from stepwell.passes.nests.reader import WinogradKernel
from stepwell.passes.nests.winograd_transforms import LineTransforms

_LINE = CACHE_LINE // FLOAT32.itemsize


class WinogradEmitter:
    def __init__(
        self,
        evaluator: Evaluator,
        kernel: WinogradKernel,
        schedule: WinogradSchedule,
        machine: Machine,
    ) -> None:
        self._evaluator, self._builder = evaluator, evaluator.builder
        self._kernel, self._layer, self._schedule = kernel, kernel.layer, schedule
        self._lanes = machine.lanes(FLOAT32)
        layer = self._layer
        self._down, self._across = layer.lines
        self._half_done = self._builder.allocate(layer.points * self._lanes, FLOAT32)
        self._transformed = self._planes(layer.channels)
        self._products = self._planes(layer.chunk)

    def emit(self) -> None:
        schedule, tiles = self._schedule, math.prod(self._layer.grid)
        counts = ceil_div(tiles, schedule.block), schedule.parts
        chunks = self._layer.filter_shape[0] // schedule.parts

        def item(number: Affine) -> None:
            block, part = delinearize(number, counts)
            first = self._builder.at_most(block * schedule.block, tiles - schedule.block)
            self._builder.each(schedule.block, lambda tile: self._transform_input(first, tile))
            self._builder.each(chunks, lambda chunk: self._chunk(first, part * chunks + chunk))

        self._builder.each(math.prod(counts), item, schedule.parallel)

    def _planes(self, columns: int) -> Buffer:
        """A matrix of tiles x `columns` for each point of a tile.

        An odd number of cache lines between rows, and between planes, spreads them over the sets.
        """
        (down, across), block = self._layer.spans, self._schedule.block
        pitch = odd_lines(columns, FLOAT32) if columns > 4 * _LINE else columns
        plane = odd_lines(block * pitch, FLOAT32)
        layout = Strided((down, across, block, columns), (across * plane, plane, pitch, 1))
        return Buffer(self._builder.allocate(layout.span, FLOAT32), layout, FLOAT32)

    def _input_corner(self, tile: Affine) -> tuple[Affine, Affine, Affine]:
        image, down, across = delinearize(tile, self._layer.grid)
        return image, down * self._down.step, across * self._across.step

    def _output_corner(self, tile: Affine) -> tuple[Affine, Affine, Affine]:
        image, down, across = delinearize(tile, self._layer.grid)
        return image, down * self._down.tile, across * self._across.tile

    def _each_vector(self, extent: int, body: Callable[[Affine, int], None]) -> None:
        """Call `body(start, width)`. The last vector overlaps its neighbour."""
        width = min(self._lanes, extent)

        def vector(number: Affine) -> None:
            body(self._builder.at_most(number * width, extent - width), width)

        self._builder.each(ceil_div(extent, width), vector)

    def _in_two_passes(
        self,
        transform: Callable[[LineTransforms, Values], Values],
        read: Callable[[int, Affine], ir.Value],
        rows: Affine | int,
        write: Callable[[Affine, int, ir.Value], None],
        width: int,
    ) -> None:
        """Down each column, then along each row: far less code than the whole 2-D transform."""
        builder, lanes, (height, span) = self._builder, self._lanes, self._layer.spans
        down, across = (LineTransforms(builder, line) for line in self._layer.lines)

        def column(j: Affine) -> None:
            for i, value in enumerate(transform(down, [read(i, j) for i in range(height)])):
                builder.store(value, self._half_done, (j + i * span) * lanes)

        def half_done(i: Affine, j: int) -> ir.Value:
            if height == 1:
                return read(0, Affine.of(j))
            return builder.load(self._half_done, (i * span + j) * lanes, width)

        def row(i: Affine) -> None:
            for j, value in enumerate(transform(across, [half_done(i, j) for j in range(span)])):
                write(i, j, value)

        if height > 1:
            builder.each(span, column)
        builder.each(rows, row)

    def _load(self, buffer: Buffer, indices: Sequence[Affine | int], width: int) -> ir.Value:
        """A vector along the buffer's last axis."""
        access = buffer.at(*affine.loops(len(indices)))
        return self._evaluator.evaluate(
            access, Lanes(tuple(map(Affine.of, indices)), len(indices) - 1, width)
        )

    def _store(self, value: ir.Value, buffer: Buffer, indices: Sequence[Affine | int]) -> None:
        self._builder.store(value, buffer.memory, buffer.at(*map(Affine.of, indices)).offset)

    def _transform_input(self, first: Affine, tile: Affine) -> None:
        image, top, left = self._input_corner(first + tile)

        def channels(start: Affine, width: int) -> None:
            self._in_two_passes(
                LineTransforms.input,
                lambda i, j: self._load(
                    self._kernel.image, (image, top + i, left + j, start), width
                ),
                self._down.span,
                lambda i, j, value: self._store(value, self._transformed, (i, j, tile, start)),
                width,
            )

        self._each_vector(self._layer.channels, channels)

    def _chunk(self, first: Affine, chunk: Affine) -> None:
        layer, each = self._layer, self._builder.each
        panels = layer.chunk // layer.panel

        def point(number: Affine) -> None:
            a, b = delinearize(number, layer.spans)
            if self._schedule.prefetch_images:
                self._prefetch_images(first, chunk, a, b)
            each(panels, lambda panel: self._multiply((chunk, a, b, panel)))

        each(layer.points, point)
        each(self._schedule.block, lambda tile: self._transform_output(first, tile, chunk))

    def _prefetch_images(self, first: Affine, chunk: Affine, row: Affine, share: Affine) -> None:
        """While the products keep the core busy, fetch what the transforms around them will touch.

        That is this block's output, and the next block's input. Each point of a tile takes one
        row of a few tiles.
        """
        layer, builder, epilogue = self._layer, self._builder, self._kernel.epilogue
        block, count = self._schedule.block, ceil_div(self._schedule.block, self._across.span)
        image = self._kernel.image.at(*affine.loops(4))

        def fetch(access: Access, corner: Point, columns: int, start: Affine, length: int) -> None:
            number, top, left = corner

            def line(n: Affine) -> None:
                for column in range(columns):
                    point = number, top + row, left + column, start + n * _LINE
                    builder.prefetch(access.buffer.memory, access.offset.substitute(point))

            builder.each(ceil_div(length, _LINE), line)

        def one_tile(number: Affine) -> None:
            tile = first + share * count + number

            def results() -> None:
                features = chunk * layer.chunk, min(layer.chunk, layer.features)
                for access in epilogue.streamed_accesses:
                    fetch(access, self._output_corner(tile), self._across.tile, *features)

            ahead = self._input_corner(tile + block)
            fetch(image, ahead, self._across.step, Affine(), layer.channels)
            builder.when([builder.within(row, self._down.tile)], results)

        builder.each(count, one_tile)

    def _product_nest(self) -> tuple[Nest, Access]:
        layer = self._layer
        chunk, a, b, panel, tile, lane, channel = affine.loops(7)
        weights = self._kernel.filters.at(chunk, a, b, panel, channel, lane)
        nest = Nest(
            extents=(*layer.filter_shape[:4], self._schedule.block, layer.panel, layer.channels, 1),
            parallel=tuple(range(6)),
            reduced=(6,),
            output=self._products.at(a, b, tile, panel * layer.panel + lane),
            result=Reduced(FLOAT32),
            term=self._transformed.at(a, b, tile, channel) * weights,
            reduction=Reduction.of("add", FLOAT32),
        )
        return nest, weights

    def _multiply(self, panel: tuple[Affine, ...]) -> None:
        """One panel of filters times the whole block, in register tiles of two heights at most."""
        (nest, weights), block = self._product_nest(), self._schedule.block
        turns = ceil_div(block, self._schedule.rows)
        rows, taller = divmod(block, turns)

        def register_tile(turn: Affine, top: Affine, height: int) -> None:
            slots = [
                Lanes((*panel, top + row, Affine.of(lane), Affine(), Affine()), 5, self._lanes)
                for row in range(height)
                for lane in range(0, self._layer.panel, self._lanes)
            ]
            prefetch = Prefetch(weights, turn, turns) if self._schedule.prefetch_weights else None
            totals = Accumulator(
                self._evaluator, nest, slots, [self._schedule.unroll], prefetch
            ).run()
            for slot, total in zip(slots, totals, strict=True):
                self._evaluator.store(total, nest.output, slot)

        self._builder.each(taller, lambda n: register_tile(n, n * (rows + 1), rows + 1))
        self._builder.each(
            turns - taller,
            lambda n: register_tile(n + taller, n * rows + taller * (rows + 1), rows),
        )

    def _transform_output(self, first: Affine, tile: Affine, chunk: Affine) -> None:
        layer, epilogue, builder = self._layer, self._kernel.epilogue, self._builder
        image, top, left = self._output_corner(first + tile)
        height = self._down.tile
        rows = builder.at_most(layer.height - top, height) if layer.height % height else height

        def features(start: Affine, width: int) -> None:
            def write(i: Affine, j: int, value: ir.Value) -> None:
                lanes = Lanes((image, top + i, left + j, chunk * layer.chunk + start), 3, width)

                def finish() -> None:
                    result = self._evaluator.evaluate(
                        epilogue.result, lanes, {Reduced(FLOAT32): value}
                    )
                    self._evaluator.store(result, epilogue.output, lanes)

                always = j <= (layer.width - 1) % self._across.tile
                builder.when([always or builder.within(left + j, layer.width)], finish)

            def read(i: int, j: Affine) -> ir.Value:
                return self._load(self._products, (i, j, tile, start), width)

            self._in_two_passes(LineTransforms.output, read, rows, write, width)

        self._each_vector(min(layer.chunk, layer.features), features)
