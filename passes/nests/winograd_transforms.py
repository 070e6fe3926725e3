"""Winograd's input and output transforms along one line of a tile, in as few vector ops as we can.

The interpolation points come in pairs, p and -p, whose rows differ only in the sign of odd terms.
"""

from collections.abc import Iterable
from itertools import islice

from mlir import ir

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.scalar import Const
from stepwell.dialects.toom_cook import Line, transforms
from stepwell.dialects.vector import Builder, Values, width_of


class LineTransforms:
    def __init__(self, builder: Builder, line: Line) -> None:
        self._builder, self._line = builder, line

    def input(self, values: Values) -> Values:
        phases, stride = enumerate(self._line.phases), self._line.stride
        return [each for n, phase in phases for each in self._input(phase, values[n::stride])]

    def output(self, values: Values) -> Values:
        products = iter(values)
        parts = [self._output(p, list(islice(products, p.span))) for p in self._line.phases]
        return [self._dot([1] * len(parts), list(each)) for each in zip(*parts, strict=True)]

    def _input(self, phase: Line, values: Values) -> Values:
        """The two rows of a pair are the sum and the difference of an even and an odd part."""
        if phase.taps == 1:
            return values
        matrix, end = transforms(phase).input, _end_of_pairs(phase)
        results = [self._dot(matrix[0], values)]
        for row in matrix[1:end:2]:
            even, odd = self._dot(row[::2], values[::2]), self._dot(row[1::2], values[1::2])
            results += self._sum_and_difference(even, odd)
        return [*results, *(self._dot(at_infinity, values) for at_infinity in matrix[end:])]

    def _output(self, phase: Line, values: Values) -> Values:
        """Even outputs need only the sum of each pair of points, odd ones only the difference."""
        if phase.taps == 1:
            return values
        end = _end_of_pairs(phase)
        pairs = [self._sum_and_difference(*values[n : n + 2]) for n in range(1, end, 2)]
        return [
            self._dot(
                [row[0], *row[1:end:2], *row[end:]],
                [values[0], *(pair[n % 2] for pair in pairs), *values[end:]],
            )
            for n, row in enumerate(transforms(phase).output)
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


def _end_of_pairs(phase: Line) -> int:
    """The points are 0, then the pairs, then infinity if their number is even."""
    return (phase.span - 1) | 1
