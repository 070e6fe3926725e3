"""Has a matrix product write its result in the order in which it is wanted."""

from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects import affine
from stepwell.dialects.builtin import before, erase_unused, users
from stepwell.dialects.linalg import Generic
from stepwell.dialects.tensor import Load
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import main_function, reductions, replace_result


@dataclass(frozen=True)
class AbsorbTransposes(Pass):
    """Only where the last axis stays last, as when attention's heads are put side by side."""

    name = "absorb-transposes"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        for op, _ in reductions(main):
            user, *others = users(op.result) or [op]
            if not others and (copy := Generic.of(user)) and (absorbed := _absorbed(copy)):
                with before(user):
                    replace_result(user, absorbed.build())
        erase_unused(main.block)


def _absorbed(copy: Generic) -> Generic | None:
    load = copy.body
    if copy.window or not copy.rank or not isinstance(load, Load) or load.map is None:
        return None
    loops = affine.loops(copy.rank)
    permutes = len(load.map) == copy.rank and set(load.map) == set(loops)
    if not permutes or load.map[-1] != loops[-1] or load.tensor.size != copy.size:
        return None
    source = Generic.of(load.tensor.producer)
    if source is None or len(source.window) != 1:
        return None
    body = source.body_at([*load.map, affine.loop(copy.rank)])
    return replace(source, shape=copy.shape, body=body)
