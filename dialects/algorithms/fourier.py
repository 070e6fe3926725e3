"""The discrete Fourier transform in O(n log n), as a few products with small matrices.

A signal is a tensor of rows, parts and points. It has one part if it is real, or else a real and
an imaginary one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stepwell.dialects.extents import least
from stepwell.dialects.ir.tensor import Pad, Slice, Tensor, reshape
from stepwell.dialects.linalg import Point, compute, reduce, transpose
from stepwell.dialects.scalar import Const, Expr
from stepwell.runtime.memory import Array

_LARGEST_RADIX = 32
_LONGEST_DIRECT = 64
_LONGEST_DIRECT_PRIME = 256  # past this, two transforms of at least twice the length cost less


@dataclass(frozen=True)
class Fourier:
    """`y[k] = sum(x[n] * exp(sign * 2 pi i * k * n / length))`, with no scaling."""

    table: Callable[[Array], Tensor]
    """Makes a constant tensor."""
    sign: int = -1

    def transform(self, signal: Tensor) -> Tensor:
        length = signal.shape[2]
        radix = max(n for n in range(1, _LARGEST_RADIX + 1) if length % n == 0)
        if length <= (_LONGEST_DIRECT if radix > 1 else _LONGEST_DIRECT_PRIME):
            return self._directly(signal)
        return self._in_two_steps(signal, radix) if radix > 1 else self._as_convolution(signal)

    def _directly(self, signal: Tensor) -> Tensor:
        rows, parts, length = signal.shape
        matrix, flat = self._matrix(signal, length), reshape(signal, (rows, parts * length))
        product = reduce(
            "add",
            (rows, 2 * length),
            flat.shape[1:],
            lambda at, n: flat[at[0], *n] * matrix[*n, at[1]],
        )
        return reshape(product, (rows, 2, length))

    def _in_two_steps(self, signal: Tensor, radix: int) -> Tensor:
        """Cooley and Tukey's: transform the columns of a `radix`-row matrix, and then its rows."""
        rows, parts, length = signal.shape
        rest = length // radix
        matrix, folded = self._matrix(signal, radix), reshape(signal, (rows, parts * radix, rest))

        def term(at: Point, n: Point) -> Expr:
            return matrix[*n, at[1]] * folded[at[0], *n, at[2]]

        columns = reduce("add", (rows, 2 * radix, rest), [parts * radix], term)
        twiddles = _roots(self.sign * np.outer(range(radix), range(rest)), length)
        turned = self._times(reshape(columns, (rows, 2, length)), twiddles.ravel())
        by_row = transpose(reshape(turned, (rows, 2, radix, rest)), (0, 2, 1, 3))
        spectra = self.transform(reshape(by_row, (rows * radix, 2, rest)))
        ordered = transpose(reshape(spectra, (rows, radix, 2, rest)), (0, 2, 3, 1))
        return reshape(ordered, (rows, 2, length))

    def _as_convolution(self, signal: Tensor) -> Tensor:
        """Bluestein's, for a length with no small factor: a convolution with a chirp."""
        length = signal.shape[2]
        size = 1 << (2 * length - 2).bit_length()
        chirp = _roots(self.sign * np.arange(length) ** 2, 2 * length)
        taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
        spectrum = Fourier(self.table, -1).transform(resized(self._times(signal, chirp), size))
        filtered = self._times(spectrum, np.fft.fft(taps) / size)
        return self._times(resized(Fourier(self.table, 1).transform(filtered), length), chirp)

    def _matrix(self, signal: Tensor, size: int) -> Tensor:
        """The transform of `size` points as a real matrix: from part and point, to the same."""
        roots = _roots(self.sign * np.outer(range(size), range(size)), size)
        real = np.block([[roots.real, roots.imag], [-roots.imag, roots.real]])
        return self.table(real[: signal.shape[1] * size].astype(signal.dtype))

    def _times(self, signal: Tensor, factors: Array) -> Tensor:
        """Each point times its complex factor."""
        rows, parts, length = signal.shape
        by_part = [np.stack([f.real, f.imag]) for f in (factors, factors * 1j)[:parts]]
        tables = [self.table(each.astype(signal.dtype)) for each in by_part]

        def element(at: Point) -> Expr:
            first, *rest = (signal[at[0], n, at[2]] * t[at[1:]] for n, t in enumerate(tables))
            return sum(rest, first)

        return compute((rows, 2, length), element)


def resized(signal: Tensor, length: int) -> Tensor:
    """Cut short, or continued with zeros."""
    rows, parts, given = signal.shape
    count = least(given, length)
    kept = Slice(signal, (0, 0, 0), (rows, parts, count), (1, 1, 1)).build()
    return Pad(kept, (0, 0, 0), (0, 0, length - count), Const(0, signal.dtype)).build()


def _roots(steps: Array, period: int) -> Array:
    """`exp(2 pi i * steps / period)`, with the symmetries of the circle kept exactly."""

    def cosine(quarters: Array) -> Array:
        folded = np.abs((quarters + 2 * period) % (4 * period) - 2 * period)
        values: Array = np.sin((period - folded) * (np.pi / 2 / period))
        return values

    quarters = steps % period * 4
    roots: Array = cosine(quarters) + 1j * cosine(quarters - period)
    return roots
