"""Tensor maps, by which Hopper's copy engine (TMA) knows a buffer."""

import dataclasses

from mlir import ir

from stepwell.dialects.builtin import create, get_attribute, set_attribute
from stepwell.dialects.ir.func import Function
from stepwell.runtime.cuda.program import TensorMap

_ATTRIBUTE = "stepwell.tensor_map"


def declare_tensor_map(buffer: ir.Value, description: TensorMap) -> ir.Value:
    """Stands for a pointer to the map, until lowering makes it a parameter of the kernel."""
    op = create("builtin.unrealized_conversion_cast", [buffer], [ir.Type.parse("!llvm.ptr")])
    set_attribute(op, _ATTRIBUTE, dataclasses.asdict(description))
    return op.result


def declared_tensor_maps(kernel: Function) -> dict[ir.Operation, TensorMap]:
    """In the order of the parameters that they become."""
    found = ((op, get_attribute(op, _ATTRIBUTE)) for op in kernel.operations)
    return {op: TensorMap(**fields) for op, fields in found if fields}
