"""Casts. Those to and from the narrow types are integer arithmetic that every target has.

float16 is MLIR's f16, which most machines convert in one instruction. The other types are
integers in the IR, so no back end ever needs a support routine for them.
"""

from stepwell.dialects.builtin import FLOAT16, FLOAT32, FLOAT64, INT32, DType, integer_like
from stepwell.dialects.ir.formats import (
    FLOAT_FORMATS,
    INTEGER_FORMATS,
    POWER_OF_TWO,
    FloatFormat,
    integer_range,
    is_narrow,
    working_dtype,
)
from stepwell.dialects.scalar import (
    Apply,
    Const,
    Expr,
    apply,
    bitcast,
    compare,
    convert,
    minimum,
    select,
)

# The layout of a float32.
_MANTISSA_BITS, _BIAS = 23, 127
_MAGNITUDE, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000
_LEAST_POWER = 1 << 22  # 2**-127, which is subnormal


def cast(value: Expr, dtype: DType) -> Expr:
    """`scalar.convert`, for any two types."""
    if value.dtype == dtype:
        return value
    if is_narrow(dtype):
        return narrow(value, dtype)
    return convert(widen(value) if is_narrow(value.dtype) else value, dtype)


def widen(value: Expr) -> Expr:
    """A narrow value in its working type. This is exact."""
    dtype = value.dtype
    if dtype == FLOAT16:
        return Apply("arith.extf", (value,), FLOAT32)
    if integers := INTEGER_FORMATS.get(dtype):
        spare = 8 - integers.bits
        return bitcast(value, working_dtype(dtype)) << spare >> spare
    return decode(value)


def narrow(value: Expr, dtype: DType, saturate: bool = False, rounding: str = "up") -> Expr:
    """`value` in a narrow type, rounded once: to even, or as `rounding` says for a power of two.

    With `saturate`, what is too large becomes the largest finite number.
    """
    if dtype in INTEGER_FORMATS:
        return _narrow_integer(value, dtype)
    single = _without_double_rounding(value)
    if dtype == POWER_OF_TWO:
        return _from_code(_encode_power(single, saturate, rounding), dtype)
    if dtype == FLOAT16 and not saturate:
        return Apply("arith.truncf", (single,), FLOAT16)
    return encode(single, dtype, saturate)


def decode(value: Expr) -> Expr:
    """The float32 that a narrow float stands for."""
    code = Apply("arith.extui", (bitcast(value, integer_like(value.dtype)),), INT32)
    if value.dtype == POWER_OF_TWO:
        bits = select(code > 0, code << _MANTISSA_BITS, _LEAST_POWER)
        return bitcast(select(code > 254, _NAN, bits), FLOAT32)
    form = FLOAT_FORMATS[value.dtype]
    if form.bias == _BIAS:
        return bitcast(code << 32 - form.bits, FLOAT32)
    magnitude = code & form.sign - 1
    normal = (magnitude << _MANTISSA_BITS - form.mantissa_bits) + _bias_difference(form)
    subnormal = bitcast(cast(magnitude, FLOAT32) * _least_step(form), INT32)
    bits = select(magnitude < 1 << form.mantissa_bits, subnormal, normal)
    if form.nan is not None:
        is_nan = magnitude > form.largest
        bits = select(is_nan if form.has_negative_zero else _equal(code, form.nan), _NAN, bits)
    if form.infinity is not None:
        bits = select(_equal(magnitude, form.infinity), _INFINITY, bits)
    return bitcast(bits | (code & form.sign) << 32 - form.bits, FLOAT32)


def encode(single: Expr, dtype: DType, saturate: bool = False) -> Expr:
    """A float32 as a narrow float. A type with neither infinity nor NaN always saturates."""
    form, bits = FLOAT_FORMATS[dtype], bitcast(single, INT32)
    magnitude, sign = bits & _MAGNITUDE, bits >> 32 - form.bits & form.sign
    rounded = _rounded(magnitude, form)
    overflow = form.largest if saturate else form.infinity or form.nan or form.largest
    code = select(rounded > form.largest, overflow, rounded)
    code = code | sign if form.has_negative_zero else select(rounded > 0, code | sign, 0)
    nan = Const(form.largest, INT32) if form.nan is None else sign | form.nan
    return _from_code(select(magnitude > _INFINITY, nan, code), dtype)


def _rounded(magnitude: Expr, form: FloatFormat) -> Expr:
    """The code nearest to a float32's magnitude, with ties to even and no upper limit."""
    dropped = _MANTISSA_BITS - form.mantissa_bits
    nudge = (magnitude >> dropped & 1) + ((1 << dropped - 1) - 1 - _bias_difference(form))
    normal = magnitude + nudge >> dropped
    if form.bias == _BIAS:
        return normal
    # Adding a number whose last bit is worth the least step makes the hardware do the rounding.
    rounder = Const(_least_step(form) * 2**_MANTISSA_BITS, FLOAT32)
    subnormal = bitcast(bitcast(magnitude, FLOAT32) + rounder, INT32) - bitcast(rounder, INT32)
    return select(magnitude < _bias_difference(form) + (1 << _MANTISSA_BITS), subnormal, normal)


def _encode_power(single: Expr, saturate: bool, rounding: str) -> Expr:
    magnitude = bitcast(single, INT32) & _MAGNITUDE
    nudge, least_of_one = {
        "up": ((1 << _MANTISSA_BITS) - 1, _LEAST_POWER + 1),
        "nearest": (1 << _MANTISSA_BITS - 1, _LEAST_POWER * 3 // 2),
        "down": (0, 2 * _LEAST_POWER),
    }[rounding]
    largest = 254 << _MANTISSA_BITS
    code = select(
        magnitude < least_of_one, 0, minimum(magnitude, largest) + nudge >> _MANTISSA_BITS
    )
    outside = (magnitude < _LEAST_POWER) | (magnitude > largest)
    return select(magnitude > _INFINITY if saturate else outside, 255, code)


def _narrow_integer(value: Expr, dtype: DType) -> Expr:
    """Integers wrap. ONNX leaves open what a float out of range gives: here, 0."""
    value, (low, high) = cast(value, working_dtype(value.dtype)), integer_range(dtype)
    if value.dtype.kind == "f":
        inside = (value > low - 1) & (value < high + 1)
        value = Apply("arith.fptosi", (select(inside, value, 0),), INT32)
    return _from_code(cast(value, INT32) & high - low, dtype)


def _without_double_rounding(value: Expr) -> Expr:
    """As a float32, rounded to odd, so that a second rounding gives what a single one would."""
    if value.dtype == FLOAT32 or value.dtype.itemsize < 4:
        return cast(value, FLOAT32)
    exact = cast(value, FLOAT64)
    nearest = cast(exact, FLOAT32)
    size, wanted = (apply("math.absf", each) for each in (cast(nearest, FLOAT64), exact))
    toward_zero = bitcast(nearest, INT32) - cast(size > wanted, INT32)
    return bitcast(toward_zero | cast((size > wanted) | (size < wanted), INT32), FLOAT32)


def _from_code(code: Expr, dtype: DType) -> Expr:
    return bitcast(cast(code, integer_like(dtype)), dtype)


def _equal(left: Expr, right: int) -> Expr:
    return compare("eq", left, right)


def _bias_difference(form: FloatFormat) -> int:
    return _BIAS - form.bias << _MANTISSA_BITS


def _least_step(form: FloatFormat) -> float:
    return 2.0 ** (1 - form.bias - form.mantissa_bits)
