"""Folds batch normalisation, and any other per-feature scale or shift, into the weights."""

import math
from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects import affine
from stepwell.dialects.affine import Affine
from stepwell.dialects.builtin import erase_unused, users
from stepwell.dialects.contraction import Contraction
from stepwell.dialects.linalg import Generic, Point, compute
from stepwell.dialects.scalar import Apply, Const, Expr, apply, map_indices
from stepwell.dialects.tensor import Load, Tensor
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import (
    constant_values,
    main_function,
    reductions,
    replace_result,
)

_SCALES = ("arith.mulf", "arith.divf")
_SHIFTS = ("arith.addf", "arith.subf")
_COMMUTATIVE = ("arith.mulf", "arith.addf")


@dataclass(frozen=True)
class FoldScales(Pass):
    """Rewrite `((x * w) + b - mean) * scale + shift` and its like to `x * w' + b'`.

    The new weights are computed by new ops, so weights that two layers share stay intact.
    """

    name = "fold-scales"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        constants = constant_values(main)
        for op, generic in reductions(main):
            contraction = Contraction.of(generic)
            if contraction is None or contraction.weights.tensor.value not in constants:
                continue
            feature = contraction.feature_loop
            chain = [] if feature is None else _chain_after(op, feature, constants)
            if feature is not None and (len(chain) > 1 or any(s.op in _SCALES for s in chain)):
                _fold(op, contraction, feature, chain)
        erase_unused(main.block)


@dataclass(frozen=True)
class _Step:
    """`previous op operand`, where the operand is a constant for each feature."""

    generic_op: ir.Operation
    op: str
    operand: Expr

    def applied_to(self, value: Expr, feature: Affine) -> Expr:
        def at_feature(index: Affine) -> Affine:
            return index.substitute([feature] * (max(index.loops, default=0) + 1))

        return apply(self.op, value, map_indices(self.operand, at_feature))


def _chain_after(op: ir.Operation, feature: int, constants: set[ir.Value]) -> list[_Step]:
    chain: list[_Step] = []
    while len(consumers := users(op.result)) == 1:
        step = _read_step(consumers[0], Tensor.of(op.result), feature, constants)
        if step is None:
            break
        chain.append(step)
        op = step.generic_op
    return chain


def _read_step(
    op: ir.Operation, previous: Tensor, feature: int, constants: set[ir.Value]
) -> _Step | None:
    generic = Generic.of(op)
    if generic is None or generic.window or generic.shape != previous.shape:
        return None
    if not isinstance(body := generic.body, Apply) or body.op not in _SCALES + _SHIFTS:
        return None
    for value, operand in [body.operands, body.operands[::-1]][: 1 + (body.op in _COMMUTATIVE)]:
        is_previous = isinstance(value, Load) and value.tensor == previous and value.is_identity
        if is_previous and _is_per_feature(operand, feature, constants):
            return _Step(op, body.op, operand)
    return None


def _is_per_feature(operand: Expr, feature: int, constants: set[ir.Value]) -> bool:
    if isinstance(operand, Const):
        # Distributing a zero or an infinity over a sum would change where NaN appears.
        return math.isfinite(operand.value) and operand.value != 0
    if not isinstance(operand, Load) or operand.tensor.value not in constants:
        return False
    return operand.map is not None and all(index.loops <= {feature} for index in operand.map)


def _fold(op: ir.Operation, contraction: Contraction, feature: int, chain: list[_Step]) -> None:
    weights, last = contraction.weights, chain[-1].generic_op
    feature_axis = (weights.map or ()).index(affine.loop(feature))
    scales = [step for step in chain if step.op in _SCALES]
    first_shift = next((n for n, step in enumerate(chain) if step.op in _SHIFTS), len(chain))

    def through(steps: list[_Step], value: Expr, index: Affine) -> Expr:
        for step in steps:
            value = step.applied_to(value, index)
        return value

    def scaled_weight(at: Point) -> Expr:
        return through(scales, weights.tensor[at], at[feature_axis])

    def bias(at: Point) -> Expr:
        return through(chain[first_shift:], Const(0, weights.dtype), at[0])

    location = ir.Location.fused([op.location, *(step.generic_op.location for step in chain)])
    with ir.InsertionPoint(last), location:
        scaled = compute(weights.tensor.shape, scaled_weight) if scales else weights.tensor
        result = total = contraction.with_operands(
            contraction.data, replace(weights, tensor=scaled)
        ).build()
        if chain[first_shift:]:
            shifts = compute([total.shape[feature]], bias)
            result = compute(total.shape, lambda at: total[at] + shifts[at[feature]])
    replace_result(last, result)
