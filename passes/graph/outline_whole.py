"""The one graph pass of -O0."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects import func
from stepwell.dialects.builtin import erase_unused, producer
from stepwell.passes.base import Pass
from stepwell.passes.graph.outlining import KernelTable, is_repeatable


@dataclass(frozen=True)
class OutlineWhole(Pass):
    """Make the whole of each entry point one kernel, so that upstream MLIR alone lowers it.

    It takes the IR of any stage up to `kernels`, which makes it the referee for the other passes.
    """

    name = "outline-whole"

    def apply(self, module: ir.Module) -> None:
        kernels = KernelTable(module)
        for function in func.entry_points(module):
            computed = [value for value in function.results if producer(value) is not None]
            if computed:
                ops = [
                    op
                    for op in function.operations
                    if not is_repeatable(op) or op.result in computed
                ]
                kernels.outline(ops, list(dict.fromkeys(computed)), "graph")
            erase_unused(function.block)
        kernels.erase_uncalled()
