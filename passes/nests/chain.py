"""A kernel of several stages that work row by row, and so can take a block of rows in turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects.builtin import DType, Shape
from stepwell.dialects.extents import Extent, exceeds_one, hint, is_open, least
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine, ceil_div, delinearize
from stepwell.dialects.ir.layout import Strided, row_major_strides
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.ir.vector import Builder
from stepwell.dialects.scalar import Expr, rewrite
from stepwell.dialects.targets.device import PIECE_BYTES
from stepwell.dialects.targets.machine import CACHE_LINE, odd_lines
from stepwell.passes.nests.nest import Access, Buffer, Nest

ATTRIBUTE = "rows"  # on the last generic of each stage: which of its axes number the rows
PRODUCT_ROWS = 16  # the rows of one tensor-core instruction
Allocate = Callable[[int, DType], ir.Value]


def inner_buffer(tensor: Tensor, axes: Sequence[int]) -> Buffer:
    """For a result that stays inside the chain: one row after another, on lines of their own.

    An odd number of cache lines between long rows spreads them over the cache's sets.
    """
    others = [axis for axis in range(tensor.rank) if axis not in axes]
    within = tuple(tensor.shape[axis] for axis in others)
    length, line = math.prod(within), CACHE_LINE // tensor.dtype.itemsize
    pitch = odd_lines(length, tensor.dtype) if hint(length) > 4 * line else length
    across = [pitch * n for n in row_major_strides(tuple(tensor.shape[axis] for axis in axes))]
    strides = dict(zip([*axes, *others], [*across, *row_major_strides(within)], strict=True))
    layout = Strided(tensor.shape, tuple(strides[axis] for axis in range(tensor.rank)))
    return Buffer(tensor.value, layout, tensor.dtype, alignment=PIECE_BYTES)


@dataclass(frozen=True)
class Stage:
    nest: Nest
    row_loops: tuple[int, ...]

    @property
    def row_length(self) -> int:
        """The elements from one row of its result to the next."""
        output = self.nest.output
        return (
            output.offset.factor(self.row_loops[-1])
            if self.row_loops
            else output.buffer.layout.span
        )


@dataclass(frozen=True)
class Chain:
    """All stages but the last write to an `inner_buffer`."""

    stages: tuple[Stage, ...]

    @property
    def rows(self) -> Shape:
        """A block is a run along the last of these."""
        return tuple(self.stages[0].nest.extents_of(self.stages[0].row_loops))

    @property
    def run_length(self) -> int:
        return self.rows[-1] if self.rows else 1

    @property
    def has_products(self) -> bool:
        return any(is_matrix_product(stage.nest) for stage in self.stages)

    @property
    def works_by_row(self) -> bool:
        """Whether each stage has the same rows, and reads only its own of an earlier result."""
        writers = {stage.nest.output.buffer: stage for stage in self.stages[:-1]}
        return all(tuple(s.nest.extents_of(s.row_loops)) == self.rows for s in self.stages) and all(
            access.stride(own) == writer.nest.output.stride(theirs)
            for stage in self.stages
            for access in _reads(stage.nest)
            if (writer := writers.get(access.buffer))
            for own, theirs in zip(stage.row_loops, writer.row_loops, strict=True)
        )

    @property
    def places(self) -> list[int]:
        """For each inner result, the first stage that used its memory. Dead results give way."""
        places: list[int] = []
        for number, stage in enumerate(self.stages[:-1]):
            read = {a.buffer for later in self.stages[number:] for a in _reads(later.nest)}
            live = {
                p for p, s in zip(places, self.stages, strict=False) if s.nest.output.buffer in read
            }
            alike = (p for p in places if p not in live and _row(self.stages[p]) == _row(stage))
            places.append(next(alike, number))
        return places

    def inner_bytes(self, block: int) -> list[int]:
        """Of each piece of memory that a block needs, at the typical sizes."""
        rows = [_row(self.stages[place]) for place in sorted(set(self.places))]
        return [block * hint(length) * dtype.itemsize for length, dtype in rows]

    def blocks(self, block: int) -> int:
        return math.prod(self.rows[:-1]) * ceil_div(self.run_length, block)

    def fitted(self, block: int) -> Extent:
        """The rows that a block really has. Products share an open run out evenly."""
        rows = self.run_length
        if block == 1 or not is_open(rows):
            return block
        return ceil_div(rows, ceil_div(rows, block)) if self.has_products else least(rows, block)

    def first_row(self, builder: Builder, number: Affine, block: int) -> list[Affine]:
        """A last block that would overhang is moved back to overlap its neighbour."""
        if not self.rows:
            return []
        *outer, last = delinearize(number, [*self.rows[:-1], ceil_div(self.run_length, block)])
        size = self.fitted(block)
        return [*outer, builder.at_most(last * size, self.run_length - size)]

    def block_nests(self, block: int, allocate: Allocate | None = None) -> list[Nest]:
        """Each stage on one block. The loops before its spare one stand for `first_row`.

        Without `allocate`, they are good only for choosing schedules.
        """
        buffers: dict[Buffer, Buffer] = {}
        for stage, place in zip(self.stages, self.places, strict=False):
            whole, length = stage.nest.output.buffer, block * stage.row_length
            memory = buffers.get(self.stages[place].nest.output.buffer, whole).memory
            if allocate and self.stages[place] is stage:
                memory = allocate(length, whole.dtype)
            buffers[whole] = replace(whole, memory=memory, layout=Strided.contiguous((length,)))
        return [self._on_block(stage, self.fitted(block), buffers) for stage in self.stages]

    def _on_block(self, stage: Stage, block: int, buffers: dict[Buffer, Buffer]) -> Nest:
        nest, extents, count = stage.nest, list(stage.nest.extents), len(stage.nest.extents)
        local, starts = list(affine.loops(count)), list(self.rows)
        for loop in stage.row_loops:
            extents[loop] = block if loop == stage.row_loops[-1] else 1
            local[loop] *= exceeds_one(extents[loop])
        moved = list(local)
        for number, loop in enumerate(stage.row_loops):
            moved[loop] += affine.loop(count + number)
            starts[number] -= extents[loop] - 1

        def placed(node: Expr) -> Expr:
            if isinstance(node, Access) and node.buffer in buffers:
                offset = node.offset.substitute(local)
                return replace(node, buffer=buffers[node.buffer], offset=offset)
            return (
                node.with_loops(lambda index: index.substitute(moved)) if node.own_indices else node
            )

        output = placed(nest.output)
        assert isinstance(output, Access)
        return replace(
            nest,
            extents=(*extents, *starts, 1),
            parallel=tuple(loop for loop in nest.parallel if exceeds_one(extents[loop])),
            output=output,
            result=rewrite(nest.result, placed),
            term=nest.term and rewrite(nest.term, placed),
        )


def is_matrix_product(nest: Nest) -> bool:
    """A sum of squares, or a dot product of two rows, is not."""
    return nest.product is not None and len({each.loops for each in nest.term_accesses}) == 2


def _reads(nest: Nest) -> list[Access]:
    return [*nest.term_accesses, *nest.result_accesses]


def _row(stage: Stage) -> tuple[int, DType]:
    return stage.row_length, stage.nest.output.dtype
