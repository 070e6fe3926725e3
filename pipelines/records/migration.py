"""Reads the logs of release 0.1.0, in which some kernels and knobs have other names.

Its Winograd kernels had no guard, and its attention did not shrink the softmax's powers. It moved
scales into the weights, which left one bias, or nothing, in their place. The loops are the same,
so a schedule for that kernel suits this one.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mlir import ir

from stepwell.dialects.algorithms import winograd_guard
from stepwell.dialects.builtin import (
    before,
    body,
    clone,
    erase_unused,
    free_values,
    get_attribute,
    operations,
)
from stepwell.dialects.ir import affine, memref
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.func import Function
from stepwell.dialects.ir.layout import Strided
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Apply, Const, decay_argument
from stepwell.passes.graph import fold_scales
from stepwell.passes.graph.outlining import UNNAMED, content_name, kind_of
from stepwell.passes.space import Point


def current_knobs(choice: Point) -> Point:
    """A GPU's block reduction was called a team."""
    if choice.get("kind") != "team":
        return choice
    renamed = {"group" if knob == "team" else knob: value for knob, value in choice.items()}
    return renamed | {"kind": "block_reduction"}


def earlier_names(kernel: Function, module: ir.Module) -> list[str]:
    """Of a planned kernel."""
    kind = kind_of(kernel.name)
    with before(kernel.op):
        copy = Function(kernel.op.clone().operation)
    copy.rename(UNNAMED)
    (_remove_guard if kind == "winograd" else _restore_powers)(copy)
    names = [content_name(copy, kind), *_names_with_scaled_weights(copy, kind, module)]
    copy.op.erase()
    return names


def _remove_guard(kernel: Function) -> None:
    for op in kernel.operations:
        generic = Generic.of(op)
        if generic and generic.attributes.get(winograd_guard.ATTRIBUTE) == winograd_guard.CHOICE:
            op.result.replace_all_uses_with(generic.loads[-2].tensor.value)
    erase_unused(kernel.block)
    had_roles = "arg_attrs" in kernel.op.attributes
    kernel.erase_unused_arguments(lambda _: True)
    if not had_roles:
        del kernel.op.attributes["arg_attrs"]


def _restore_powers(kernel: Function) -> None:
    for op in kernel.operations:
        match (generic := Generic.of(op)) and generic.body:
            case Apply("arith.mulf", (power, Const())) if decay_argument(power):
                product = operations(body(op))[-2]
                product.result.replace_all_uses_with(product.operands[0])
                erase_unused(body(op))


def _names_with_scaled_weights(kernel: Function, kind: str, module: ir.Module) -> Iterator[str]:
    """The kernel no longer says which axis has the features, so each is tried."""
    folded = [op for op in kernel.operations if _scales_attribute(op)]
    for axes in itertools.product(*(range(op.result.type.rank) for op in folded)) if folded else ():
        former = _with_biases(kernel, dict(zip(folded, axes, strict=True)), module)
        name = content_name(former, kind)
        former.op.erase()
        yield name


def _scales_attribute(op: ir.Operation) -> str | None:
    attribute: str | None = get_attribute(op, f"stepwell.{fold_scales.ATTRIBUTE}", None)
    return attribute


def _with_biases(kernel: Function, axes: Mapping[ir.Operation, int], module: ir.Module) -> Function:
    """A planned kernel first views each operand as a tensor, in the order of their first use."""
    views = [op.result for op in kernel.operations if op.name == "bufferization.to_tensor"]
    rest = kernel.operations[2 * len(views) :]
    former, copies, roles = Function.create(module, UNNAMED), dict[ir.Value, ir.Value](), []
    biases: dict[ir.Operation, Tensor] = {}

    def keep(argument: ir.Value) -> None:
        copies[argument] = former.add_argument(argument.type)
        roles.append(kernel.argument_roles[argument.arg_number])

    with ir.InsertionPoint(former.block), ir.Location.unknown():
        for op in rest:
            for value in [op.operands[0]] if op in axes else free_values(op):
                if value not in copies and value in views:
                    keep(kernel.arguments[number := views.index(value)])
                    clone(kernel.operations[2 * number], copies)
                    clone(kernel.operations[2 * number + 1], copies)
            if _scales_attribute(op) == "shifted":
                biases[op] = _add_bias(former, Tensor.of(op.result), axes[op])
                roles.append(max(kernel.argument_roles, key=lambda r: r.get(memref.ALIGNED, 1)))
        for argument in kernel.arguments[len(views) :]:
            keep(argument)
        for op in rest:
            if op in axes:
                copies[op.result] = _stand_in(op, biases.get(op), axes[op], copies)
            else:
                clone(op, copies)
    former.finish(argument_roles=roles if any(roles) else None)
    erase_unused(former.block)
    return former


def _add_bias(function: Function, result: Tensor, axis: int) -> Tensor:
    shape, dtype = (result.shape[axis],), result.dtype
    flat = function.add_argument(memref.flat_type(*shape, dtype))
    return Tensor.of(
        memref.to_tensor(memref.with_strides(flat, Strided(shape, (1,))), shape, dtype)
    )


def _stand_in(
    op: ir.Operation, bias: Tensor | None, axis: int, copies: Mapping[ir.Value, ir.Value]
) -> ir.Value:
    sums, result = Tensor.of(copies[op.operands[0]]), Tensor.of(op.result)
    if bias is None:
        return sums.value
    folded, at = Generic.of(op), affine.loops(result.rank)
    assert folded is not None
    attributes = {
        name: attribute
        for name, attribute in folded.attributes.items()
        if name != fold_scales.ATTRIBUTE
    }
    total = replace(
        folded, body=cast(sums[at], result.dtype) + bias[at[axis]], attributes=attributes
    ).build()
    total.value.owner.operands[2] = copies[op.operands[-1]]  # ops share their `tensor.empty`
    return total.value
