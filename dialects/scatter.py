"""A scatter, which linalg cannot express, as a loop over the updates."""

from mlir import ir

from stepwell.dialects.builtin import create, element_type
from stepwell.dialects.memref import index_constant
from stepwell.dialects.tensor import Tensor, result_tensor


def scatter(data: Tensor, targets: Tensor, updates: Tensor, combine: str | None) -> Tensor:
    """`data[targets[n]] = updates[n]` in order, on flat tensors.

    `combine` names an arith op that merges each update with the value it meets.
    """
    index, element = ir.IndexType.get(), data.value.type.element_type
    bounds = map(index_constant, (0, updates.size, 1))
    result = result_tensor("scf.for", [*bounds, data.value], data.shape, data.dtype, regions=1)
    block = result.value.owner.regions[0].blocks.append(index, data.value.type)
    position, current = block.arguments
    with ir.InsertionPoint(block):
        stored = create("tensor.extract", [targets.value, position], [element_type(targets.dtype)])
        target = create("arith.index_cast", [stored.result], [index]).result
        value = create("tensor.extract", [updates.value, position], [element]).result
        if combine:
            old = create("tensor.extract", [current, target], [element]).result
            value = create(combine, [old, value], [element]).result
        updated = create("tensor.insert", [value, current, target], [current.type])
        create("scf.yield", [updated.result])
    return result
