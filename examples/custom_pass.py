"""A pipeline script with a pass of its own. It rewrites `x / 3` as `x * (1 / 3)`, which is faster.

stepwell run MODEL --pipeline examples/custom_pass.py --check
"""

from dataclasses import replace

from mlir import ir

import stepwell
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Apply, Const
from stepwell.passes.graph.rewriting import rewrite_generics


class MultiplyByReciprocal(stepwell.Pass):
    """Replace a division by a literal with a multiplication."""

    def apply(self, module: ir.Module) -> None:
        rewrite_generics(module, self.rule)

    def rule(self, generic: Generic) -> Generic | None:
        match generic.body:
            case Apply("arith.divf", (dividend, Const(divisor))) if divisor:
                return replace(generic, body=dividend * (1 / divisor))
        return None


def pipeline(standard: stepwell.Pipeline) -> stepwell.Pipeline:
    """Ours runs last of the graph passes, and then one of upstream's."""
    return standard.append("optimize", MultiplyByReciprocal(), "cse")
