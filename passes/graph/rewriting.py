"""What graph passes share: finding generics, replacing ops, and knowing what is constant."""

from collections.abc import Iterator

from mlir import ir

from stepwell.dialects import func
from stepwell.dialects.builtin import free_values, get_attribute, set_attribute
from stepwell.dialects.func import Function
from stepwell.dialects.linalg import Generic
from stepwell.dialects.tensor import Tensor


def main_function(module: ir.Module) -> Function:
    return func.functions(module)[func.MAIN]


def reductions(function: Function) -> Iterator[tuple[ir.Operation, Generic]]:
    """Each generic that reduces, read only when its turn comes."""
    for op in function.operations:
        reduces = op.name == "linalg.generic" and "reduction" in str(
            op.attributes["iterator_types"]
        )
        if reduces and (generic := Generic.of(op)):
            yield op, generic


def replace_result(op: ir.Operation, replacement: Tensor) -> None:
    """The op stays, unused, until `erase_unused` runs."""
    op.result.replace_all_uses_with(replacement.value)


def decline(op: ir.Operation, why: str) -> None:
    """Record in the IR that an optimisation was not made."""
    set_attribute(op, func.DECLINED, [*get_attribute(op, func.DECLINED, ()), why])


def constant_values(function: Function) -> set[ir.Value]:
    """The values that depend on no input of the model."""
    arguments = zip(function.arguments, function.argument_roles, strict=True)
    constants = {value for value, role in arguments if func.INPUT not in role}
    for op in function.operations:
        if constants.issuperset(free_values(op)):
            constants.update(op.results)
    return constants
