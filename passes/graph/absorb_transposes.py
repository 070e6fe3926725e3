"""Has a matrix product write its result in the order in which it is wanted."""

from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects.builtin import before, erase_unused, users
from stepwell.dialects.ir import affine
from stepwell.dialects.linalg import Generic
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import (
    main_function,
    read_transpose,
    reductions,
    replace_result,
)


@dataclass(frozen=True)
class AbsorbTransposes(Pass):
    """Only where the last axis stays last, as when attention's heads are put side by side."""

    name = "absorb-transposes"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        for op, product in reductions(main):
            if len(product.window) != 1 or len(readers := users(op.result)) != 1:
                continue
            if (copy := Generic.of(readers[0])) and (absorbed := _absorbed(product, copy)):
                with before(readers[0]):
                    replace_result(readers[0], absorbed.build())
        erase_unused(main.block)


def _absorbed(product: Generic, copy: Generic) -> Generic | None:
    _, axes = read_transpose(copy) or (None, ())
    if axes[-1:] != (copy.rank - 1,):
        return None
    body = product.body_at([affine.loop(n) for n in (*axes, copy.rank)])
    return replace(product, shape=copy.shape, body=body)
