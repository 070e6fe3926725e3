"""Moves and pools quantised tensors as integers, so that no float copy of them is stored."""

from dataclasses import dataclass, replace

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import FLOAT32, INT8, INT16, before, erase_unused, users
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Concat, Load, Pad, Reshape, Slice, Tensor
from stepwell.dialects.linalg import Generic, Point, Reduction, compute
from stepwell.dialects.scalar import Const, Expr, apply, loops_of, rewrite, select
from stepwell.dialects.views.quantized import Quantized
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import converts_bytes, main_function, replace_result

_LARGEST = Reduction.of("max", FLOAT32)


@dataclass(frozen=True)
class MoveQuantized(Pass):
    """Dequantise after a reshape, slice, copy or max pool, and quantise before a concat."""

    name = "move-codes"

    def apply(self, module: ir.Module) -> None:
        main = main_function(module)
        if not converts_bytes(main):
            return
        for op in main.graph_operations:
            with before(op):
                if moved := _on_integers(op):
                    replace_result(op, moved)
        erase_unused(main.block)


def _on_integers(op: ir.Operation) -> Tensor | None:
    if view := Reshape.of(op) or Slice.of(op):
        source = Quantized.of(view.source)
        if source is None or source.parameter_loops:
            return None
        return replace(source, integers=replace(view, source=source.integers).build()).build()
    generic = Generic.of(op)
    if generic is None:
        return None
    if not isinstance(generic.body, Load):
        return _quantized_in_parts(op, generic)
    return _pooled(generic, generic.body) if generic.window else _copied(generic, generic.body)


def _copied(generic: Generic, load: Load) -> Tensor | None:
    """A transpose, a broadcast or a gather."""
    source = Quantized.of(load.tensor)
    if source is None or (load.map is None and source.parameter_loops):
        return None
    integers = replace(generic, body=source.integers[load.indices]).build()
    return replace(source.seen_at(load.map or ()), integers=integers).build()


def _pooled(generic: Generic, load: Load) -> Tensor | None:
    pad = Pad.of(load.tensor.producer)
    source = Quantized.of(pad.source if pad else load.tensor)
    if generic.reduction != _LARGEST or (pad and pad.fill != _LARGEST.identity):
        return None
    if source is None or (scale := source.scale) is None or source.parameter_loops:
        return None

    def rising(at: Point) -> Expr:
        """A negative scale reverses the order of the integers."""
        return cast(source.difference(at), INT16) * select(scale < 0, Const(-1, INT16), 1)

    reduction, integers = Reduction.of("max", INT16), compute(source.integers.shape, rising)
    if pad:
        integers = replace(pad, source=integers, fill=reduction.identity).build()
    largest = replace(generic, body=integers[load.indices], reduction=reduction).build()

    def element(at: Point) -> Expr:
        value = cast(largest[at], FLOAT32) * apply("math.absf", scale)
        return select(largest[at] > reduction.identity, value, -np.inf)

    return compute(generic.shape, element)


def _quantized_in_parts(op: ir.Operation, generic: Generic) -> Tensor | None:
    """Bytes that are made from a concat of floats, element by element."""
    if generic.window or generic.body.dtype != INT8:
        return None
    whole = next((load for load in generic.loads if load.tensor.shape == generic.shape), None)
    concat = whole and Concat.of(whole.tensor.producer)
    if not whole or not concat or not whole.is_identity or users(whole.tensor.value) != [op]:
        return None

    def applied_to(value: Expr) -> Expr:
        return rewrite(generic.body, lambda node: value if node == whole else node)

    if loops_of(applied_to(Const(0, whole.dtype))) or not any(map(Quantized.of, concat.sources)):
        return None

    def part(source: Tensor) -> Tensor:
        return compute(source.shape, lambda at: applied_to(source[at]))

    return Concat(tuple(map(part, concat.sources)), concat.axis).build()
