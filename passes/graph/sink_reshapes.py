"""Moves reshapes out from between a reduction and the elementwise ops that follow it."""

from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects import affine
from stepwell.dialects.builtin import DType, Shape, before, erase_unused
from stepwell.dialects.layout import row_major_strides
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Expr, indices_of, map_indices, rewrite
from stepwell.dialects.tensor import Load, Reshape, Tensor, reshape
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import main_function, replace_result


@dataclass(frozen=True)
class SinkReshapes(Pass):
    """So that a Gemm on flattened rows gets its activation and its residual as an epilogue."""

    name = "sink-reshapes"

    def apply(self, module: ir.Module) -> None:
        main, anchored = main_function(module), set[Tensor]()
        for op in main.graph_operations:
            if (generic := Generic.of(op)) is None:
                continue
            whole = [load.tensor for load in generic.loads if _is_whole(load, generic)]
            if generic.window or anchored.intersection(whole):
                anchored.add(Tensor.of(op.result))
            elif source := next((t for t in map(_unshaped, whole) if t in anchored), None):
                with before(op):
                    if sunk := _in_shape(generic, source.shape):
                        anchored.add(sunk)
                        replace_result(op, reshape(sunk, generic.shape))
        erase_unused(main.block)


def _is_whole(load: Load, generic: Generic) -> bool:
    return load.is_identity and load.tensor.shape == generic.shape


def _unshaped(tensor: Tensor) -> Tensor:
    while view := Reshape.of(tensor.producer):
        tensor = view.source
    return tensor


def _in_shape(generic: Generic, shape: Shape) -> Tensor | None:
    """None where an operand that is broadcast would need divisions in its indices."""
    at = affine.loops(len(shape))
    position = affine.linearize(at, row_major_strides(shape))
    point = affine.delinearize(position, generic.shape)
    whole = [load for load in generic.loads if _is_whole(load, generic)]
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
