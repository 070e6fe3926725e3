"""Divides by a softmax's sum after the product that follows, where there is less to scale."""

import math
from dataclasses import dataclass, replace

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import (
    DType,
    before,
    body,
    erase_unused,
    integer_like,
    operations,
    users,
)
from stepwell.dialects.extents import Extent, hint, is_open, most, provably
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.tensor import Load, Tensor
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Apply, Const, Expr, bitcast, decay_argument, loops_of, number
from stepwell.dialects.views.contraction import Contraction
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import (
    constant_values,
    main_function,
    reductions,
    replace_result,
)
from stepwell.passes.target_info import target_info


@dataclass(frozen=True)
class DeferSoftmaxScale(Pass):
    """`(powers * factor) @ values` becomes `(powers @ values) * factor`.

    The powers shrink by a power of two, which the factor undoes exactly. They then add up to at
    most 1, as the probabilities did, so the product is no larger than the largest value.
    A product that may stay outside the softmax's kernel, with weights or on a GPU, is left alone.
    """

    name = "defer-softmax-scale"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        if not target_info(module).fuses_attention or not any(
            map(_is_decay, main.graph_operations)
        ):
            return
        constants = constant_values(main)
        for op, generic in reductions(main):
            product = Contraction.of(generic)
            if product is None or product.weights.tensor.value in constants:
                continue
            if parts := _powers_and_factor(product):
                with before(op):
                    replace_result(op, _scaled_afterwards(product, *parts))
                _shrink(parts[0].tensor, count := math.prod(generic.window))
                _keep_finite(parts[1].tensor, count)
        erase_unused(main.block)


def _is_decay(op: ir.Operation | None) -> bool:
    """The names of its scalar ops spare most generics a closer look."""
    if op is None or op.name != "linalg.generic":
        return False
    generic = Generic.of(op) if "math.exp" in (each.name for each in operations(body(op))) else None
    return generic is not None and not generic.window and decay_argument(generic.body) is not None


def _powers_and_factor(product: Contraction) -> tuple[Load, Load] | None:
    """Over the product's loops."""
    data, generic = product.data, product.generic
    is_smaller = hint(generic.size) < hint(data.tensor.size)
    if product.is_integer or data.dtype != generic.body.dtype or not is_smaller:
        return None
    scaling = Generic.of(data.tensor.producer)
    if scaling is None or scaling.window or len(users(data.tensor.value)) > 1:
        return None
    match scaling.body_at(data.map or ()):
        case Apply("arith.mulf", (Load() as powers, Load() as factor)) if powers.map and _is_decay(
            powers.tensor.producer
        ):
            is_by_row = all(n < generic.rank for n in loops_of(factor))
            return (powers, factor) if is_by_row and _normalizes(factor, powers) else None
    return None


def _normalizes(factor: Load, powers: Load) -> bool:
    """Whether the factor is 1 over the powers' sum, and nothing else would see either change."""
    reciprocal = Generic.of(factor.tensor.producer)
    match reciprocal and reciprocal.body:
        case Apply("arith.divf", (Const(1), Load(sums))) if total := Generic.of(sums.producer):
            is_sum = total.reduction is not None and total.reduction.is_float_sum
            is_of_powers = isinstance(total.body, Load) and total.body.tensor == powers.tensor
            readers = [len(users(each.value)) for each in (powers.tensor, sums, factor.tensor)]
            return is_sum and is_of_powers and readers == [2, 1, 1]
    return False


def _shrink(powers: Tensor, count: Extent) -> None:
    op, generic = powers.producer, Generic.of(powers.producer)
    assert op is not None and generic is not None
    with before(op):
        shrunk = generic.body * share_of(count, generic.body.dtype)
        replace_result(op, replace(generic, body=shrunk).build())


def _keep_finite(factor: Tensor, count: Extent) -> None:
    """A product with no terms is 0, and must stay so, though the factor is 1 over nothing."""
    op, generic = factor.producer, Generic.of(factor.producer)
    assert op is not None and generic is not None and isinstance(generic.body, Apply)
    if not provably(count > 0):
        one, total = generic.body.operands
        with before(op):
            finite = one / (total + number(most(0, 1 - count), total.dtype))
            replace_result(op, replace(generic, body=finite).build())


def share_of(count: Extent, dtype: DType) -> Expr:
    """1 over the first power of two above `count`."""
    if not is_open(count):
        return Const(0.5 ** count.bit_length(), dtype)
    bits, digits = bitcast(number(count, dtype), integer_like(dtype)), np.finfo(dtype).nmant
    return 0.5 / bitcast(bits >> digits << digits, dtype)


def _scaled_afterwards(product: Contraction, powers: Load, factor: Load) -> Tensor:
    sums = product.with_operands(powers, product.weights).build()
    return Generic(sums.shape, sums[affine.loops(sums.rank)] * factor).build()
