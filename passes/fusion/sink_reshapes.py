"""Moves reshapes out from between a reduction and the elementwise ops that follow it."""

from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects.builtin import DType, Shape, before, erase_unused, producer
from stepwell.dialects.ir import affine
from stepwell.dialects.ir.layout import row_major_strides
from stepwell.dialects.ir.tensor import Reshape, Tensor, reshape
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Expr, indices_of, map_indices, rewrite
from stepwell.passes.base import Pass
from stepwell.passes.fusion.fuse_kernels import FuseKernels
from stepwell.passes.graph.rewriting import is_whole, main_function, replace_result


@dataclass(frozen=True)
class SinkReshapes(Pass):
    """So that a Gemm on flattened rows gets its activation and its residual as an epilogue."""

    name = "sink-reshapes"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        for op in main.graph_operations:
            follows_reshape = any(Reshape.of(producer(operand)) for operand in op.operands)
            if not follows_reshape or (generic := Generic.of(op)) is None or generic.window:
                continue
            whole = _whole_operands(generic)
            source = next(filter(_is_anchored, map(_unshaped, whole)), None)
            if source and not any(map(_is_anchored, whole)):
                with before(op):
                    if sunk := _in_shape(generic, source.shape):
                        replace_result(op, reshape(sunk, generic.shape))
        erase_unused(main.block)


def _is_anchored(tensor: Tensor) -> bool:
    """Whether it is a reduction's result, or follows from one element by element."""
    pending = [tensor]
    for _ in range(FuseKernels.most_ops):
        if not pending:
            break
        if (generic := Generic.of(pending.pop(0).producer)) is not None:
            if generic.window:
                return True
            pending += _whole_operands(generic)
    return False


def _whole_operands(generic: Generic) -> list[Tensor]:
    return [load.tensor for load in generic.loads if is_whole(load, generic)]


def _unshaped(tensor: Tensor) -> Tensor:
    while view := Reshape.of(tensor.producer):
        tensor = view.source
    return tensor


def _in_shape(generic: Generic, shape: Shape) -> Tensor | None:
    """None where an operand that is broadcast would need divisions in its indices."""
    at = affine.loops(len(shape))
    position = affine.linearize(at, row_major_strides(shape))
    point = affine.delinearize(position, generic.shape)
    whole = [load for load in generic.loads if is_whole(load, generic)]
    holes: dict[Expr, Expr] = {load: _Hole(n, load.dtype) for n, load in enumerate(whole)}
    hollow = rewrite(generic.body, lambda node: holes.get(node, node))
    moved = map_indices(hollow, lambda index: index.substitute(point).simplify(shape))
    if any(index.divisions for index in indices_of(moved)):
        return None
    filled = {holes[load]: reshape(_unshaped(load.tensor), shape)[at] for load in whole}
    return replace(generic, shape=shape, body=rewrite(moved, lambda n: filled.get(n, n))).build()


@dataclass(frozen=True)
class _Hole(Expr):
    """Stands for an operand whose indices are not to be rewritten."""

    number: int
    dtype: DType
