"""A nest that multiplies rows of data by weights in panels, which may be a formula."""

from __future__ import annotations

from dataclasses import dataclass

from stepwell.dialects.builtin import FLOAT32, INT16
from stepwell.dialects.extents import is_open
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.scalar import Apply, Expr, Index, loops_of, walk
from stepwell.dialects.views.fields import is_constant_over, value_range
from stepwell.passes.nests.nest import Access, Nest, accesses

PAIR = 2  # the steps of the depth that a dot instruction takes of 16-bit integers
_RUNS = (128, 64, 32, 16)
_PERIODS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Scaling:
    """Each `block` of integer products is scaled by `data * weights`."""

    data: Access
    weights: Expr
    block: int


@dataclass(frozen=True)
class MatrixProduct:
    """Its last two parallel loops are the panels and their columns. The others are the rows."""

    nest: Nest
    data: Access
    weights: Expr
    scaling: Scaling | None = None
    """None for a product of floats."""

    @staticmethod
    def of(nest: Nest) -> MatrixProduct | None:
        is_sum = nest.reduction and nest.reduction.is_float_sum and len(nest.reduced) == 1
        if (
            not is_sum
            or len(nest.parallel) < 2
            or nest.has_open([*nest.parallel[-2:], *nest.reduced])
        ):
            return None
        match nest.term:
            case Apply("arith.mulf", (Access() as data, weights), dtype) if dtype == FLOAT32:
                found = MatrixProduct(nest, data, weights)
            case Apply("arith.mulf", (Apply("arith.sitofp", (integers,)), scales)):
                return _of_integers(nest, integers, scales)
            case _:
                return None
        return found if found.is_regular else None

    @property
    def row_loops(self) -> tuple[int, ...]:
        return self.nest.parallel[:-2]

    @property
    def panel_loop(self) -> int:
        return self.nest.parallel[-2]

    @property
    def column_loop(self) -> int:
        return self.nest.parallel[-1]

    @property
    def depth_loop(self) -> int:
        return self.nest.reduced[0]

    @property
    def rows(self) -> int:
        return self.nest.count(self.row_loops)

    @property
    def panels(self) -> int:
        return self.nest.extents[self.panel_loop]

    @property
    def width(self) -> int:
        return self.nest.extents[self.column_loop]

    @property
    def depth(self) -> int:
        return self.nest.extents[self.depth_loop]

    @property
    def is_widened(self) -> bool:
        return self.scaling is not None or not isinstance(self.weights, Access)

    @property
    def streams(self) -> list[Access]:
        """What it reads of each panel."""
        listed = accesses(self.weights) + accesses(self.scaling.weights if self.scaling else None)
        return [access for access in listed if access.stride(self.panel_loop)]

    @property
    def period(self) -> int:
        """Unrolled by so many steps of the depth, every shift is a constant."""
        shifts = [node.affine for node in walk(self.weights) if isinstance(node, Index)]
        periods = (n for n in _PERIODS if not any(self.at_step(i, n, 0).loops for i in shifts))
        return next(periods, 1)

    @property
    def is_regular(self) -> bool:
        own = {self.panel_loop, self.column_loop}
        by_row = [self.data, *([self.scaling.data] if self.scaling else [])]
        by_column = [self.weights, *([self.scaling.weights] if self.scaling else [])]
        return (
            all(own.isdisjoint(loops_of(each)) and each.gathered is None for each in by_row)
            and all(loops_of(each) <= {*own, self.depth_loop} for each in by_column)
            and all(map(self._is_in_panels, (a for each in by_column for a in accesses(each))))
            and bool(self.streams)
        )

    def at_step(self, index: Affine, run: int, step: int) -> Affine:
        """At that step of each `run` of the depth."""
        point = list(affine.loops(len(self.nest.extents)))
        point[self.depth_loop] = point[self.depth_loop] * run + step
        return index.substitute(point).in_lowest_terms(self.nest.extents)

    def is_paired(self, access: Access) -> bool:
        first, second = (self.at_step(access.offset, PAIR, step) for step in range(PAIR))
        return second == first + 1

    def _is_in_panels(self, access: Access) -> bool:
        across, next_panel = access.stride(self.column_loop), access.stride(self.panel_loop)
        if access.gathered or next_panel is None or is_open(next_panel):
            return False
        if self.scaling and self.is_paired(access):
            return across == PAIR
        is_shared = is_constant_over(access, self.depth_loop, PAIR, self.nest.extents)
        return across in (0, 1) and (is_shared or not self.scaling)


def _of_integers(nest: Nest, integers: Expr, scales: Expr) -> MatrixProduct | None:
    def is_constant(root: Expr, run: int) -> bool:
        return is_constant_over(root, nest.reduced[0], run, nest.extents)

    match integers, scales:
        case (
            Apply(
                "arith.muli",
                (Apply("arith.extsi", (Access() as data,)), Apply("arith.extsi", (codes,))),
            ),
            Apply("arith.mulf", (Access() as by_row, by_column)),
        ) if data.dtype == codes.dtype == INT16 and scales.dtype == FLOAT32:
            depth = nest.extents[nest.reduced[0]]
            block = next((n for n in _RUNS if depth % n == 0 and is_constant(scales, n)), 0)
            found = MatrixProduct(nest, data, codes, Scaling(by_row, by_column, block))
            shifts = [node for node in walk(codes) if isinstance(node, Index)]
            has_pairs = found.is_paired(data) and all(is_constant(i, PAIR) for i in shifts)
            is_small = max(map(abs, value_range(codes))) * block <= 1 << 16
            return found if block and has_pairs and found.is_regular and is_small else None
    return None
