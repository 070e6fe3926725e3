"""Winograd's input and output transforms along one line of a tile, in as few vector ops as we can.

The interpolation points come in pairs, p and -p, whose rows differ only in the sign of odd terms.
"""

from collections.abc import Iterable

from mlir import ir

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.scalar import Const
from stepwell.dialects.vector import Builder, Values, width_of
from stepwell.dialects.winograd import transforms


class LineTransforms:
    def __init__(self, builder: Builder, tile: int) -> None:
        self._builder, self._matrices = builder, transforms(tile)

    def input(self, line: Values) -> Values:
        """The two rows of a pair are the sum and the difference of an even and an odd part."""
        at_zero, *paired, at_infinity = self._matrices.input
        results = [self._dot(at_zero, line)]
        for row in paired[::2]:
            even, odd = self._dot(row[::2], line[::2]), self._dot(row[1::2], line[1::2])
            results += self._sum_and_difference(even, odd)
        return [*results, self._dot(at_infinity, line)]

    def output(self, line: Values) -> Values:
        """Even outputs need only the sum of each pair of points, odd ones only the difference."""
        at_zero, *paired, at_infinity = line
        pairs = [self._sum_and_difference(*paired[n : n + 2]) for n in range(0, len(paired), 2)]
        return [
            self._dot(
                [row[0], *row[1:-1:2], row[-1]], [at_zero, *(p[n % 2] for p in pairs), at_infinity]
            )
            for n, row in enumerate(self._matrices.output)
        ]

    def _sum_and_difference(self, left: ir.Value, right: ir.Value) -> Values:
        return [self._builder.op(op, left, right) for op in ("arith.addf", "arith.subf")]

    def _dot(self, coefficients: Iterable[float], values: Values) -> ir.Value:
        """Zeros are skipped, and a coefficient of 1 goes first, where it saves a multiplication."""
        terms = [(float(c), value) for c, value in zip(coefficients, values, strict=True) if c]
        (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        builder, width = self._builder, width_of(total)
        if first != 1:
            total = builder.op("arith.mulf", total, builder.constant(Const(first, FLOAT32), width))
        for coefficient, value in rest:
            if abs(coefficient) == 1:
                total = builder.op("arith.addf" if coefficient > 0 else "arith.subf", total, value)
            else:
                scale = builder.constant(Const(coefficient, FLOAT32), width)
                total = builder.multiply_add(value, scale, total)
        return total
