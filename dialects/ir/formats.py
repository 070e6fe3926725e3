"""The narrow element types, which are stored but never computed in.

Each takes whole bytes, as in NumPy: a type of 2, 4 or 6 bits lies in the low bits of one.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class FloatFormat:
    """A code is a sign bit above a magnitude: the biased exponent, then the mantissa."""

    bits: int
    mantissa_bits: int
    bias: int
    largest: int
    """The magnitude of the largest finite number."""
    infinity: int | None = None
    nan: int | None = None

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    @property
    def has_negative_zero(self) -> bool:
        return self.nan != self.sign


@dataclass(frozen=True)
class IntegerFormat:
    bits: int
    is_signed: bool


def _by_dtype(**formats: Any) -> dict[np.dtype[Any], Any]:
    return {np.dtype(getattr(ml_dtypes, name, name)): each for name, each in formats.items()}


FLOAT_FORMATS: dict[np.dtype[Any], FloatFormat] = _by_dtype(
    float16=FloatFormat(16, 10, 15, 0x7BFF, infinity=0x7C00, nan=0x7E00),
    bfloat16=FloatFormat(16, 7, 127, 0x7F7F, infinity=0x7F80, nan=0x7FC0),
    float8_e4m3fn=FloatFormat(8, 3, 7, 0x7E, nan=0x7F),
    float8_e4m3fnuz=FloatFormat(8, 3, 8, 0x7F, nan=0x80),
    float8_e5m2=FloatFormat(8, 2, 15, 0x7B, infinity=0x7C, nan=0x7E),
    float8_e5m2fnuz=FloatFormat(8, 2, 16, 0x7F, nan=0x80),
    float6_e2m3fn=FloatFormat(6, 3, 1, 0x1F),
    float6_e3m2fn=FloatFormat(6, 2, 3, 0x1F),
    float4_e2m1fn=FloatFormat(4, 1, 1, 0x7),
)
INTEGER_FORMATS: dict[np.dtype[Any], IntegerFormat] = _by_dtype(
    int4=IntegerFormat(4, True),
    uint4=IntegerFormat(4, False),
    int2=IntegerFormat(2, True),
    uint2=IntegerFormat(2, False),
)
POWER_OF_TWO: np.dtype[Any] = np.dtype(ml_dtypes.float8_e8m0fnu)
"""Eight bits of exponent, with no sign and no zero."""

WORKING_DTYPES: dict[np.dtype[Any], np.dtype[Any]] = {
    **dict.fromkeys([*FLOAT_FORMATS, POWER_OF_TWO], np.dtype(np.float32)),
    **{d: np.dtype("i1" if each.is_signed else "u1") for d, each in INTEGER_FORMATS.items()},
}
"""For each narrow type, the type that holds all its values and that arithmetic is done in."""


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype in WORKING_DTYPES


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return WORKING_DTYPES.get(dtype, dtype)


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The least and the greatest value."""
    count = 1 << bit_width(dtype)
    return (-count // 2, count // 2 - 1) if working_dtype(dtype).kind == "i" else (0, count - 1)


def bit_width(dtype: np.dtype[Any]) -> int:
    described = FLOAT_FORMATS.get(dtype) or INTEGER_FORMATS.get(dtype)
    return described.bits if described else 8 * dtype.itemsize
