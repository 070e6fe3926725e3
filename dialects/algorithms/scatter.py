"""A scatter, which linalg cannot express, as a loop over the updates."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import body, create, element_type, operations
from stepwell.dialects.ir.sizes import index_value
from stepwell.dialects.ir.tensor import Tensor, result_tensor

_FETCHING = ["tensor.extract", "arith.index_cast", "tensor.extract"]


@dataclass(frozen=True)
class Scatter:
    """`data[targets[n]] = updates[n]` in order, on flat tensors."""

    data: Tensor
    targets: Tensor
    updates: Tensor
    combine: str | None
    """An arith op that merges each update with the value that it meets."""

    @staticmethod
    def of(op: ir.Operation | None) -> Scatter | None:
        if op is None or op.name != "scf.for" or len(op.results) != 1:
            return None
        ops = operations(body(op))
        names = [each.name for each in ops]
        if names[:3] != _FETCHING or names[-2] != "tensor.insert" or len(ops) not in (5, 7):
            return None
        targets, updates = (Tensor.of(ops[n].operands[0]) for n in (0, 2))
        combine = names[4] if len(ops) > 5 else None
        return Scatter(Tensor.of(op.operands[3]), targets, updates, combine)

    def build(self) -> Tensor:
        data, targets, updates, combine = self.data, self.targets, self.updates, self.combine
        index, element = ir.IndexType.get(), data.value.type.element_type
        bounds = map(index_value, (0, updates.size, 1))
        result = result_tensor("scf.for", [*bounds, data.value], data.shape, data.dtype, regions=1)
        block = result.value.owner.regions[0].blocks.append(index, data.value.type)
        position, current = block.arguments
        with ir.InsertionPoint(block):
            stored = create(
                "tensor.extract", [targets.value, position], [element_type(targets.dtype)]
            )
            target = create("arith.index_cast", [stored.result], [index]).result
            value = create("tensor.extract", [updates.value, position], [element]).result
            if combine:
                old = create("tensor.extract", [current, target], [element]).result
                value = create(combine, [old, value], [element]).result
            updated = create("tensor.insert", [value, current, target], [current.type])
            create("scf.yield", [updated.result])
        return result
