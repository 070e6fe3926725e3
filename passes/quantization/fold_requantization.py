"""Shortens the arithmetic between one integer layer's sums and the next one's operands."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import FLOAT32, INT8, INT32, before, erase_unused, users
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Load, Tensor
from stepwell.dialects.linalg import Generic, reduce
from stepwell.dialects.scalar import (
    Apply,
    Const,
    Expr,
    apply,
    at_least,
    at_most,
    bitcast,
    loops_of,
    maximum,
    rewrite,
    select,
    walk,
)
from stepwell.dialects.views.contraction import Contraction
from stepwell.dialects.views.quantized import Rounding, clamped
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import (
    constant_values,
    converts_bytes,
    main_function,
    once_each,
    replace_result,
)

_ROUNDER = Const(1.5 * 2**23, FLOAT32)  # adding it leaves the nearest integer in the low bits
_LARGEST = float(np.finfo(FLOAT32).max)
_LEAST_DIVISOR = 2.0**-90
_SATURATING_SHARE = 2.0**-60  # of a layer's constants: a divisor below it saturates each integer
_DEAD_DEPTH = 4  # as many as a bias, an activation and a quantisation leave behind


@dataclass(frozen=True)
class FoldRequantization(Pass):
    """Fold a quantisation's scale into the scales and the bias of the layer before it.

    A zero point that is added only to be taken off again moves into the bounds of the clamp.
    """

    name = "fold-requantization"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        if not converts_bytes(main):
            return
        constants, rounded = constant_values(main), set[ir.Value]()
        for op in main.graph_operations:
            generic = Generic.of(op)
            if generic and (rounding := Rounding.of(generic)) and op.result not in constants:
                with before(op):
                    _Folding(generic, rounding, constants, rounded).replace(op)
        erase_unused(main.block)


@dataclass(frozen=True)
class _Folding:
    generic: Generic
    rounding: Rounding
    constants: set[ir.Value]
    rounded: set[ir.Value]
    """What earlier foldings have left to be rounded."""

    def replace(self, op: ir.Operation) -> None:
        zero = self.rounding.zero or Const(0, INT32)
        bounds = (Const(end, FLOAT32) - cast(zero, FLOAT32) for end in self.rounding.bounds)
        low, high = (once_each(self.generic, bound) for bound in bounds)
        steps = self._tensor(clamped(self._ratio(), low, high))
        self.rounded.update(n.tensor.value for n in walk(steps) if isinstance(n, Load))
        whole = bitcast(steps + _ROUNDER, INT32) - bitcast(_ROUNDER, INT32)
        if reader := self._only_reader(Tensor.of(op.result)):
            self._bypass(reader, Tensor.of(op.result), steps, whole)
        replace_result(op, Generic(self.generic.shape, cast(whole + zero, INT8)).build())

    def _tensor(self, value: Expr) -> Expr:
        return Generic(self.generic.shape, value).build()[affine.loops(self.generic.rank)]

    def _ratio(self) -> Expr:
        """Only a layer's result may be off by a rounding error. Other values are divided."""
        match self.rounding.ratio:
            case Apply("arith.divf", (Load() as source, scale)) if self._is_constant(
                scale
            ) and self._follows_a_sum(source):
                steps = list(self._constant_steps(source))
                divisor = self._floored(scale, [operand for _, operand in steps])
                # Two shifts may cancel, or round on purpose, which they would not once divided.
                if sum(op != "arith.mulf" for op, _ in steps) > 1:
                    return source * self._divided(Const(1, FLOAT32), divisor)
                return self._divided(source, divisor)
        return self.rounding.ratio

    def _constant_steps(self, value: Expr) -> Iterator[tuple[str, Expr]]:
        """Each op by which a constant scales or shifts what becomes `value`, and that constant."""
        match self._formula(value):
            case Apply("arith.addf" | "arith.subf" | "arith.mulf" as op, operands):
                for each in operands:
                    is_constant = self._is_constant(each)
                    yield from [(op, each)] if is_constant else self._constant_steps(each)

    def _floored(self, scale: Expr, constants: list[Expr]) -> Expr:
        """A divisor so small that every integer saturates, raised until it leaves the terms finite.

        Else two infinite terms would give NaN, where their sum has a sign.
        """
        largest: Expr = Const(0, FLOAT32)
        for constant in constants:
            largest = maximum(largest, self._largest(constant))
        floor = at_most(largest * _SATURATING_SHARE, _LEAST_DIVISOR)
        is_negative = bitcast(scale, INT32) < 0
        return select(apply("math.absf", scale) < floor, select(is_negative, -floor, floor), scale)

    def _largest(self, constant: Expr) -> Expr:
        shape = [
            n if loop in loops_of(constant) else 1 for loop, n in enumerate(self.generic.shape)
        ]
        # CSE would put a maximum's -inf into the pools' kernels, whose text keys their records.
        return -reduce("min", (), shape, lambda *_: -apply("math.absf", constant))[()]

    def _divided(self, value: Expr, scale: Expr) -> Expr:
        if self._is_constant(value):
            # An infinite factor would make NaN of a sum of 0.
            return once_each(self.generic, at_most(at_least(value / scale, -_LARGEST), _LARGEST))
        match self._formula(value):
            case Apply("arith.addf", (left, right)):
                return self._divided(left, scale) + self._divided(right, scale)
            case Apply("arith.mulf", (varying, factor)) if self._is_constant(factor):
                return varying * self._divided(factor, scale)
        return value * self._divided(Const(1, FLOAT32), scale)

    def _formula(self, value: Expr) -> Expr:
        source = self._source(value)
        return source.body if source and not source.window else value

    def _is_constant(self, value: Expr) -> bool:
        return all(n.tensor.value in self.constants for n in walk(value) if isinstance(n, Load))

    def _source(self, value: Expr) -> Generic | None:
        """What computes a value at this very point, and for nothing else."""
        if not isinstance(value, Load) or value.tensor.shape != self.generic.shape:
            return None
        is_private = value.is_identity and len(_live_users(value.tensor.value)) == 1
        return Generic.of(value.tensor.producer) if is_private else None

    def _follows_a_sum(self, value: Load) -> bool:
        """With no rounding between, or the result would depend on who else reads its integers."""
        source = None if value.tensor.value in self.rounded else self._source(value)
        if source and source.window:
            return bool((contraction := Contraction.of(source)) and contraction.is_integer)
        return bool(source and any(map(self._follows_a_sum, source.loads)))

    def _only_reader(self, integers: Tensor) -> ir.Operation | None:
        """One that will share a kernel with the quantisation, so that no float is stored."""
        readers = _live_users(integers.value)
        generic = Generic.of(readers[0]) if len(readers) == 1 else None
        if generic is None or generic.window or generic.shape != integers.shape:
            return None
        is_shared = generic.body.dtype.kind == "f" and len(users(readers[0].result)) > 1
        return None if is_shared else readers[0]

    def _bypass(self, reader: ir.Operation, integers: Tensor, steps: Expr, whole: Expr) -> None:
        def direct(node: Expr) -> Expr:
            if isinstance(node, Apply) and node.op == "arith.sitofp" and node.operands == (whole,):
                return apply("math.roundeven", steps) if node.dtype == FLOAT32 else node
            return whole if self.rounding.is_undone_by(node, integers) else node

        generic = Generic.of(reader)
        assert generic is not None
        with before(reader):
            replace_result(reader, replace(generic, body=rewrite(generic.body, direct)).build())


def _live_users(value: ir.Value, depth: int = _DEAD_DEPTH) -> list[ir.Operation]:
    """Without the ops that have been replaced, and those that only they read."""

    def is_live(op: ir.Operation) -> bool:
        return not depth or len(op.results) != 1 or bool(_live_users(op.result, depth - 1))

    return list(filter(is_live, users(value)))
