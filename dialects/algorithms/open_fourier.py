"""The discrete Fourier transform of a length that only a call can tell.

It is Bluestein's convolution with a chirp, over a cube of points that is large enough. The cube's
transform is a matrix product along each of its axes, so the cost is O(n**(4/3)) for every length.
Its three transforms would add up their errors, so it works in float64. Signals are as in `fourier`.
"""

import math
from collections.abc import Callable

from stepwell.dialects.algorithms.fourier import resized
from stepwell.dialects.builtin import FLOAT64, INT64
from stepwell.dialects.extents import Extent, hint
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import Point, compute, reduce
from stepwell.dialects.scalar import Expr, Index, apply, arithmetic, at_most, number, select


def transform_of_open_length(
    signal: Tensor, sign: int, measure: Callable[[Tensor, int], Extent]
) -> Tensor:
    """`measure` makes an extent of a scalar, given its typical value."""
    length = signal.shape[2]
    root = apply("math.powf", number(2 * length, FLOAT64), 1 / 3)
    side = measure(compute((), lambda _: cast(root, INT64)), int(hint(2 * length) ** (1 / 3))) + 1
    size = side * side * side

    def mirrored_square(n: Expr) -> Expr:
        distance = at_most(at_most(n, size - n), length)  # no output meets the taps beyond
        return distance * distance

    chirp = _roots(length, lambda n: n * n * sign, 2 * length)
    taps = _roots(size, lambda n: mirrored_square(n) * -sign, 2 * length)
    cube = _Cube(side)
    wide = compute(signal.shape, lambda at: cast(signal[at], FLOAT64))
    spectrum = cube.transform(resized(_times(wide, chirp), size), -1)
    convolved = cube.transform(_times(spectrum, cube.transform(taps, -1)), 1)
    turned = _times(resized(convolved, length), chirp)
    return compute(turned.shape, lambda at: cast(turned[at] / size, signal.dtype))


class _Cube:
    """Transforms of `side`**3 points."""

    def __init__(self, side: Extent) -> None:
        self._side = side

    def transform(self, signal: Tensor, sign: int) -> Tensor:
        """Stockham's: each step transforms the leading digit, and moves it behind the rest."""
        side, (rows, _, size) = self._side, signal.shape
        matrix = self._matrix(sign)
        for rest, done in (side * side, 1), (side, side), (1, side * side):
            columns = _product(matrix, reshape(signal, (rows, 2 * side, side * side)))
            signal = self._turned(reshape(columns, (rows, 2, side, rest, done)), sign)
        return reshape(signal, (rows, 2, size))

    def _matrix(self, sign: int) -> Tensor:
        """From part and point, to the same."""
        side = self._side

        def element(at: Point) -> Expr:
            steps = Index(at[1]) * Index(at[3]) * sign
            return _wave(steps, side, Index(at[2] - at[0]))

        return reshape(compute((2, side, 2, side), element), (2 * side, 2 * side))

    def _turned(self, signal: Tensor, sign: int) -> Tensor:
        """Times the twiddle factors, with the digit that was transformed after those to come."""
        rows, _, side, rest, done = signal.shape

        def twiddle(at: Point) -> Expr:
            steps = Index(at[1]) * Index(at[2]) * sign
            return _wave(steps, side * rest, Index(at[0]))

        def element(at: Point) -> Expr:
            own, other = (signal[at[0], n, at[3], at[2], at[4]] for n in (at[1], 1 - at[1]))
            return _part(at, own, other, *(twiddles[n, at[2], at[3]] for n in range(2)))

        twiddles = compute((2, rest, side), twiddle)
        return compute((rows, 2, rest, side, done), element)


def _product(matrix: Tensor, columns: Tensor) -> Tensor:
    def term(at: Point, n: Point) -> Expr:
        return matrix[*n, at[1]] * columns[at[0], *n, at[2]]

    return reduce("add", columns.shape, matrix.shape[:1], term)


def _times(signal: Tensor, factors: Tensor) -> Tensor:
    """Each row times the one row of `factors`."""
    rows, parts, length = signal.shape

    def element(at: Point) -> Expr:
        if parts == 1:
            return signal[at[0], 0, at[2]] * factors[0, at[1], at[2]]
        other = signal[at[0], 1 - at[1], at[2]]
        return _part(at, signal[at], other, factors[0, 0, at[2]], factors[0, 1, at[2]])

    return compute((rows, 2, length), element)


def _part(at: Point, own: Expr, other: Expr, real: Expr, imaginary: Expr) -> Expr:
    """Part `at[1]` of a product, from that part of one factor and its other part."""
    return own * real + other * select(Index(at[1]) > 0, imaginary, -imaginary)


def _roots(count: Extent, steps: Callable[[Expr], Expr], period: Extent) -> Tensor:
    """One row of `exp(2 pi i * steps(n) / period)`."""
    return compute((1, 2, count), lambda at: _wave(steps(Index(at[2])), period, Index(at[1])))


def _wave(steps: Expr, period: Extent, quarters: Expr) -> Expr:
    """The cosine of `steps / period` turns, less some quarters. With one, it is the sine."""
    turns = cast(arithmetic("rem", steps, period), FLOAT64) / period - cast(quarters, FLOAT64) / 4
    return apply("math.cos", turns * math.tau)
