"""Moves the work that depends on weights alone out of @main."""

from dataclasses import dataclass

from mlir import ir

from stepwell.dialects import func
from stepwell.dialects.builtin import erase_unused, users
from stepwell.dialects.func import Function
from stepwell.passes.base import Pass
from stepwell.passes.graph.outlining import Copier, is_repeatable
from stepwell.passes.graph.rewriting import constant_values, main_function


@dataclass(frozen=True)
class HoistWeights(Pass):
    """Make @prepare, which runs once, and pass its results to @main as further arguments."""

    name = "hoist-weights"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        constants = constant_values(main)
        hoisted = [
            op
            for op in main.operations
            if len(op.results) and op.results[0] in constants and not is_repeatable(op)
        ]
        inside = set(hoisted)
        needed = [r for op in hoisted for r in op.results if not inside.issuperset(users(r))]
        if not needed or func.PREPARE in func.functions(module):
            return
        _build_prepare(module, main, hoisted, needed)
        for value in needed:
            value.replace_all_uses_with(main.add_argument(value.type))
        prepared = [{func.PREPARED: number} for number in range(len(needed))]
        main.update_signature([*main.argument_roles, *prepared])
        erase_unused(main.block)
        main.erase_unused_arguments(lambda role: func.WEIGHT in role)


def _build_prepare(
    module: ir.Module, main: Function, ops: list[ir.Operation], results: list[ir.Value]
) -> None:
    copier = Copier(Function.create(module, func.PREPARE))
    for op in ops:
        copier.copy(op)
    roles = dict(zip(main.arguments, main.argument_roles, strict=True))
    copier.target.finish(list(map(copier.value, results)), [roles[v] for v in copier.sources])
    copier.target.op.move_before(main.op)
