"""Views of quantisation to 8 bits, and of a tensor that is `(integer - zero) * scale`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from stepwell.dialects.builtin import FLOAT32, INT8, INT16, INT32, UINT8, DType
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Load, Pad, Tensor
from stepwell.dialects.linalg import Generic, compute
from stepwell.dialects.scalar import (
    Apply,
    Const,
    Expr,
    Operand,
    apply,
    loops_of,
    map_indices,
    select,
    walk,
)
from stepwell.dialects.views.contraction import extended


@dataclass(frozen=True)
class Quantized:
    """`zero` and `scale` are formulas over the tensor's own axes."""

    integers: Tensor
    """Of 8 bits, or of 16 once they are `centred`."""
    unsigned: bool
    zero: Expr | None
    """An int32 within the range of the integers."""
    scale: Expr | None
    """None where the tensor is of int32, as the operands of ConvInteger are."""

    @staticmethod
    def of(tensor: Tensor, stored_types: Sequence[DType] = (INT8,)) -> Quantized | None:
        generic = Generic.of(tensor.producer)
        if generic is None or generic.window:
            return None
        value, zero, scale = generic.body, None, None
        match value:
            case Apply("arith.mulf", (Apply("arith.sitofp", (whole,)), factor), dtype) if (
                dtype == FLOAT32
            ):
                value, scale = whole, factor
        if isinstance(value, Apply) and value.op == "arith.subi":
            value, zero = value.operands
        match value:
            case Apply("arith.extsi" | "arith.extui" as op, (Load() as integer,), dtype) if (
                integer.dtype in stored_types
                and dtype == INT32
                and integer.tensor.shape == tensor.shape
                and integer.is_identity
                and (zero is None or _is_extended_byte(zero, op))
            ):
                return Quantized(integer.tensor, op == "arith.extui", _folded(zero), scale)
        return None

    @property
    def parameter_loops(self) -> frozenset[int]:
        """The axes along which the zero point or the scale varies."""
        return frozenset().union(*(loops_of(each) for each in (self.zero, self.scale) if each))

    def seen_at(self, point: Sequence[Affine]) -> Quantized:
        """With the parameters over the loops of an op that reads the tensor at `point`."""
        zero, scale = (
            each and map_indices(each, lambda index: index.substitute(point))
            for each in (self.zero, self.scale)
        )
        return replace(self, zero=zero, scale=scale)

    def difference(self, point: Sequence[Affine]) -> Expr:
        """`integer - zero`, as an int32."""
        integer, zero = extended(self.integers[point], self.unsigned), self.seen_at(point).zero
        return integer - zero if zero else integer

    def build(self) -> Tensor:
        value = self.difference(affine.loops(self.integers.rank))
        if self.scale:
            value = cast(value, FLOAT32) * self.scale
        return Generic(self.integers.shape, value).build()

    # The same values, in other integers

    def centred(self) -> Quantized:
        integers = compute(self.integers.shape, lambda at: cast(self.difference(at), INT16))
        return Quantized(integers, False, None, self.scale)

    def with_sign(self, unsigned: bool) -> Quantized:
        if unsigned == self.unsigned:
            return self
        integers = compute(self.integers.shape, lambda at: self.integers[at] ^ -128)
        zero = (self.zero or Const(0, INT32)) + (128 if unsigned else -128)
        return Quantized(integers, unsigned, _folded(zero), self.scale)

    def padded(self, low: Sequence[int], high: Sequence[int]) -> Quantized:
        """Inside a border of the zero point, which must be one number."""

        def bordered(integers: Tensor, fill: float) -> Tensor:
            return Pad(integers, tuple(low), tuple(high), Const(fill, integers.dtype)).build()

        if self.zero is None or isinstance(self.zero, Const):
            return replace(
                self, integers=bordered(self.integers, self.zero.value if self.zero else 0)
            )
        # A border is a literal. Bytes wrap, so taking the zero point off and on again is exact.
        byte = cast(self.zero, INT8)
        inner = bordered(compute(self.integers.shape, lambda at: self.integers[at] - byte), 0)
        return replace(self, integers=compute(inner.shape, lambda at: inner[at] + byte))


@dataclass(frozen=True)
class Rounding:
    """The byte nearest to `ratio + zero`, with ties of `ratio` to even. NaN gives the least."""

    ratio: Expr
    zero: Expr | None
    """An int32 within the range of the integers."""
    unsigned: bool

    @staticmethod
    def of(generic: Generic) -> Rounding | None:
        match generic.body:
            case Apply("arith.trunci", (Apply("arith.fptosi", (value,)),)) if not generic.window:
                nodes = [node for node in walk(value) if isinstance(node, Apply)]
            case _:
                return None
        rounded = next((n for n in reversed(nodes) if n.op == "math.roundeven"), None)
        if rounded is None or rounded.dtype != FLOAT32:
            return None
        shifts = [n.operands[1] for n in nodes if n.op == "arith.addf" and n.operands[0] is rounded]
        zero = shifts[0].children[0] if shifts and shifts[0].children else None
        for unsigned in True, False:
            found = Rounding(rounded.operands[0], zero, unsigned)
            if zero and not _is_extended_byte(zero, found._extension):
                continue
            if Generic(generic.shape, found.integer).computes_as(generic):
                return found
        return None

    @property
    def bounds(self) -> tuple[int, int]:
        return (0, 255) if self.unsigned else (-128, 127)

    @property
    def integer(self) -> Expr:
        value = apply("math.roundeven", self.ratio)
        value = clamped(value + cast(self.zero, FLOAT32) if self.zero else value, *self.bounds)
        return cast(Apply("arith.fptosi", (value,), INT32), UINT8 if self.unsigned else INT8)

    def is_undone_by(self, value: Expr, integers: Tensor) -> bool:
        """Whether `value` is `integer - zero`, where `integers` holds this rounding's results."""
        zero = None
        if isinstance(value, Apply) and value.op == "arith.subi":
            value, zero = value.operands
        match value:
            case Apply(self._extension, (Load() as integer,), dtype) if dtype == INT32:
                same_zero = zero_key(zero) == zero_key(self.zero)
                return same_zero and integer.tensor == integers and integer.is_identity
        return False

    @property
    def _extension(self) -> str:
        return "arith.extui" if self.unsigned else "arith.extsi"


def clamped(value: Expr, low: Operand, high: Operand) -> Expr:
    """Two instructions. NaN gives `low`."""
    raised = select(value > low, value, low)
    return select(raised < high, raised, high)


def zero_key(zero: Expr | None) -> tuple[Hashable, ...]:
    """Equal for zero points that are computed alike."""
    nodes = walk(folded) if (folded := _folded(zero)) else ()
    return tuple(node.op if isinstance(node, Apply) else node for node in nodes)


def _is_extended_byte(value: Expr, op: str) -> bool:
    if isinstance(value, Const):
        return -128 <= value.value - 128 * (op == "arith.extui") < 128
    return isinstance(value, Apply) and value.op == op and value.operands[0].dtype == INT8


def _folded(zero: Expr | None) -> Expr | None:
    """A zero point that is made of literals as one literal, or as None if that is 0."""
    match zero:
        case Apply("arith.extsi" | "arith.extui" as op, (Const(value),)):
            zero = Const(value % 256 if op == "arith.extui" else value, INT32)
        case Apply("arith.addi", (Const(left), Const(right))):
            zero = Const(left + right, INT32)
    return None if zero == Const(0, INT32) else zero
