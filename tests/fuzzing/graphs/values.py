"""A tensor as the reference has it, and how far from that each of its elements may be.

Each value has *shadows*: copies that were computed with noise wherever an engine may round. An
element's tolerance follows from how far its own shadows stray, so from nothing but the terms that
flow into it. It is *open*, and may be anything, where they disagree on a NaN or an infinity.
"""

import functools
from dataclasses import dataclass

import numpy as np
import onnx

SHADOWS = 8
_MARGIN = 8  # the noise of several terms may cancel, even in every shadow
_MOST_TENSOR_CORE_DRIFT = 4e-3
_ANYTHING = [np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 1, -1]  # one for each shadow


class UnfitError(Exception):
    """The step does not suit the graph as it stands, and is taken back."""


def require(condition):
    if not condition:
        raise UnfitError


@dataclass(eq=False)
class Value:
    name: str
    array: np.ndarray
    """float16 is held as float32, as it is between nodes."""
    dtype: np.dtype
    shadows: list | None = None
    """None where every engine must give the same bits."""
    coarse: np.ndarray | None = None
    """A copy with the noise of tf32 and fp16. None for what no node has rounded."""

    @staticmethod
    def given(name, array):
        array = np.asarray(array)
        return Value(name, widened(array), array.dtype)

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def stored(self):
        with np.errstate(over="ignore"):
            return self.array.astype(self.dtype)

    @property
    def is_exact(self):
        return self.shadows is None

    @functools.cached_property
    def is_finite(self):
        return all(np.isfinite(each).all() for each in (self.array, *(self.shadows or ())))

    @functools.cached_property
    def largest(self):
        """Of the finite elements."""
        return float(np.abs(finite_part(self.array).astype(float)).max(initial=0))

    @property
    def is_tame(self):
        return self.is_finite and self.largest < 1e4

    @property
    def type(self):
        element = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        return onnx.helper.make_tensor_type_proto(element, self.shape)

    @property
    def info(self):
        return onnx.helper.make_value_info(self.name, self.type)

    @functools.cached_property
    def tolerance(self):
        """For each element. It is infinite for one that is open."""
        if self.is_exact:
            return np.zeros(self.shape)
        drifts = np.abs(finite_part(self.shadows).astype(float) - finite_part(self.array))
        least = 8 * np.finfo(self.array.dtype).smallest_normal
        return np.where(are_open(self.array, self.shadows), np.inf, _MARGIN * drifts.max(0) + least)

    @property
    def can_be_judged(self):
        """Whether enough elements are held tightly for a fault to show."""
        is_tight = self.tolerance <= 0.02 * np.maximum(np.abs(finite_part(self.array)), 0.01)
        return 2 * np.count_nonzero(is_tight) >= self.array.size

    @property
    def bears_tensor_cores(self):
        if self.dtype.kind != "f":
            return True
        if not self.is_finite or not (self.largest == 0 or 1e-2 < self.largest < 1e3):
            return False
        drift = 0 if self.coarse is None else np.abs(self.coarse - self.array).max(initial=0)
        return drift <= _MOST_TENSOR_CORE_DRIFT * self.largest

    def fault_in(self, got, allowance=1):
        """What is wrong with an engine's result, if anything is."""
        if (got.dtype, got.shape) != (self.dtype, self.shape):
            return f"expected {self.dtype}{list(self.shape)}, not {got.dtype}{list(got.shape)}"
        wrong = ~self._admits(got, allowance) if self.dtype.kind == "f" else got != self.array
        if not wrong.any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        return (
            f"{np.count_nonzero(wrong)} of {got.size} elements are wrong. That at {list(at)} is "
            f"{got[at]!s}, not {self.array[at]!s} within {self.tolerance[at] * allowance:.1e}"
        )

    def _admits(self, got, allowance):
        reach = self.tolerance * allowance
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = (np.asarray(self.array + each, self.dtype) for each in (-reach, reach))
        are_nan = np.isnan(got) & np.isnan(self.array)
        return np.isinf(reach) | are_nan | ((low <= got) & (got <= high))


def widened(array):
    return array.astype(np.float32) if array.dtype == np.float16 else array


def finite_part(array):
    return np.nan_to_num(array, posinf=0, neginf=0)


def are_open(array, shadows):
    def special_part(each):
        return np.nan_to_num(np.where(np.isfinite(each), 0, each), nan=1, posinf=2, neginf=3)

    return (special_part(shadows) != special_part(array)).any(0)


def opened(shadows, where):
    """All that depends on those elements is then open too, unless it is the same for any value."""
    pairs = zip(_ANYTHING, shadows, strict=True)
    return [np.where(where, each.dtype.type(filler), each) for filler, each in pairs]
