"""float16 conversions for an x86 without F16C, where LLVM would call a support library."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import FLOAT16, DType, before, dtype_of, nested_operations
from stepwell.dialects.ir.casts import decode, encode
from stepwell.dialects.ir.vector import is_vector, lanes_type, splat, width_of
from stepwell.dialects.linalg import scalar_op
from stepwell.dialects.scalar import Apply, Const, Expr, walk
from stepwell.dialects.targets.machine import Machine


@dataclass(frozen=True)
class _Operand(Expr):
    dtype: DType


def expand_halves(module: ir.Module) -> None:
    if _converts_halves(Machine.of(module)):
        return
    for op in nested_operations(module.operation):
        if op.name == "arith.extf" and _dtype(op.operands[0]) == FLOAT16:
            _replace(op, decode(_Operand(FLOAT16)))
        elif op.name == "arith.truncf" and _dtype(op.result) == FLOAT16:
            _replace(op, encode(_Operand(_dtype(op.operands[0])), FLOAT16))


def _converts_halves(machine: Machine) -> bool:
    if not machine.is_x86:
        return True
    return machine.cpu in ("x86-64-v3", "x86-64-v4") or "+f16c" in machine.features.split(",")


def _dtype(value: ir.Value) -> DType:
    return dtype_of(value.type.element_type if is_vector(value) else value.type)


def _replace(op: ir.Operation, formula: Expr) -> None:
    values: dict[Expr, ir.Value] = {}
    width = width_of(op.result)
    with before(op):
        for node in walk(formula):
            if isinstance(node, Apply):
                operands = [values[child] for child in node.operands]
                values[node] = scalar_op(node, operands, lanes_type(node.dtype, width))
            else:
                values[node] = splat(node, width) if isinstance(node, Const) else op.operands[0]
    op.result.replace_all_uses_with(values[formula])
    op.erase()
