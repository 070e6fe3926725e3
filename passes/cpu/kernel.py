"""Reads a kernel function into what the emitters take, or says why none can take it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from mlir import ir

from stepwell.dialects import affine, memref, winograd
from stepwell.dialects.builtin import dtype_of
from stepwell.dialects.func import Function
from stepwell.dialects.layout import Strided
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Expr, indices_of, rewrite, walk
from stepwell.dialects.tensor import Load, Tensor, dense_value, fill_value, read_literal
from stepwell.dialects.winograd import WinogradLayer
from stepwell.passes.cpu.loop_space import LoopSpace
from stepwell.passes.cpu.nest import Buffer, Nest, Reduced, with_accesses
from stepwell.runtime.memory import Array

_PLUMBING = ("tensor.empty", "memref.reinterpret_cast")


@dataclass(frozen=True)
class WinogradKernel:
    layer: WinogradLayer
    image: Buffer
    filters: Buffer
    epilogue: Nest
    """Over batch, row, column and feature, in that order."""


@dataclass(frozen=True)
class Declined:
    why: str


Kernel = tuple[Nest, ...] | WinogradKernel


def read_kernel(function: Function) -> Kernel | Declined:
    try:
        return _Reader().read(function)
    except _DeclineError as error:
        return Declined(f"no emitter: {error}")


class _DeclineError(Exception):
    pass


class _Reader:
    def __init__(self) -> None:
        self._buffers: dict[Tensor, Buffer] = {}
        self._elementwise: dict[Tensor, Generic] = {}  # each with its producers inlined
        self._reductions: dict[Tensor, Generic] = {}

    def read(self, function: Function) -> Kernel:
        nests: list[Nest] = []
        for op in function.operations:
            if op.name == "bufferization.materialize_in_destination":
                stored = self._stored(Tensor.of(op.operands[0]), _buffer(op.operands[1]))
                if isinstance(stored, WinogradKernel):
                    return stored
                nests.append(stored)
            elif op.name == "linalg.fill" and not len(op.results):
                nests.append(_fill_nest(op))
            elif op.name not in _PLUMBING and not (
                op.name == "arith.constant" and read_literal(op.result)
            ):
                self._define(op)
        return tuple(nests)

    def _define(self, op: ir.Operation) -> None:
        if len(op.results) != 1 or not isinstance(op.result.type, ir.RankedTensorType):
            raise _DeclineError(f"the kernel holds {op.name}")
        tensor = Tensor.of(op.result)
        if op.name == "bufferization.to_tensor":
            self._buffers[tensor] = _buffer(op.operands[0])
        elif (table := dense_value(tensor)) is not None:
            layout = Strided.contiguous(tensor.shape)
            self._buffers[tensor] = Buffer(tensor.value, layout, tensor.dtype, table=table.copy())
        elif constant := fill_value(tensor):
            self._elementwise[tensor] = Generic(tensor.shape, constant)
        elif generic := Generic.of(op):
            body = generic.body if generic.window else _without_unit_loops(generic)
            inlined = replace(generic, body=rewrite(body, self._inline))
            (self._reductions if generic.window else self._elementwise)[tensor] = inlined
        else:
            raise _DeclineError(f"the kernel holds {op.name}")

    def _inline(self, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.tensor not in self._elementwise:
            return node
        if node.map is None:
            raise _DeclineError("a computed tensor is gathered from")
        source = self._elementwise[node.tensor]
        return source.body if node.is_identity else source.body_at(node.map)

    def _stored(self, tensor: Tensor, destination: Buffer) -> Nest | WinogradKernel:
        point = affine.loops(tensor.rank)
        formula = self._inline(tensor[point])
        inner = [n for n in walk(formula) if isinstance(n, Load) and n.tensor not in self._buffers]
        space, output = LoopSpace.of(tensor.shape), destination.at(*point)
        if not inner:
            return Nest.over(space, output, self._flat(formula)).merged()
        source = inner[0].tensor
        anchor = self._reductions.get(source)
        aligned = all(load.tensor == source and load.is_identity for load in inner)
        if anchor is None or not aligned or anchor.shape != tensor.shape:
            raise _DeclineError("the result does not come from one reduction, point by point")
        result = self._flat(rewrite(formula, lambda n: Reduced(n.dtype) if n in inner else n))
        if winograd.NOTE in anchor.notes:
            return self._winograd(anchor, Nest.over(space, output, result))
        space, term = LoopSpace.of(anchor.shape, anchor.window), self._flat(anchor.body)
        split = space.split_divisions(indices_of(term))
        nest = Nest.over(split, output, result, term, anchor.reduction)
        # A split rounds loops up, and terms are computed at the extra points too.
        if nest.guards and not all(each.stays_inside(nest.extents) for each in nest.term_accesses):
            nest = Nest.over(space, output, result, term, anchor.reduction)
        return nest.merged()

    def _flat(self, formula: Expr) -> Expr:
        if any(isinstance(n, Load) and n.tensor not in self._buffers for n in walk(formula)):
            raise _DeclineError("one reduction feeds another")
        return with_accesses(formula, self._buffers)

    def _winograd(self, last: Generic, epilogue: Nest) -> WinogradKernel:
        """Check that the three generics compute just what their note says."""
        layer = WinogradLayer(**last.notes[winograd.NOTE])
        matrices = winograd.transforms(layer.tile)
        products, output_matrix = _two_operands(last)
        transformed, filters = _two_operands(middle := self._reductions.get(products))
        image, input_matrix = _two_operands(first := self._reductions.get(transformed))
        stages = [
            (first, layer.input_stage(image, input_matrix)),
            (middle, layer.product_stage(transformed, filters)),
            (last, layer.output_stage(products, output_matrix)),
        ]
        tables = [(input_matrix, matrices.input), (output_matrix, matrices.output)]
        if not (
            all(found is not None and found.computes_as(wanted) for found, wanted in stages)
            and all(_holds(tensor, matrix) for tensor, matrix in tables)
            and {image, filters} <= self._buffers.keys()
            and filters.shape == layer.filter_shape
        ):
            raise _DeclineError("the generics differ from the Winograd layer that they name")
        return WinogradKernel(layer, self._buffers[image], self._buffers[filters], epilogue)


def _without_unit_loops(generic: Generic) -> Expr:
    """A reader may index an axis of extent 1 by 0, and have another use for its loop's number."""
    return generic.body_at([affine.loop(n) * (size > 1) for n, size in enumerate(generic.shape)])


def _holds(tensor: Tensor, matrix: Array) -> bool:
    table = dense_value(tensor)
    return table is not None and np.array_equal(table, matrix.astype(tensor.dtype))


def _two_operands(generic: Generic | None) -> tuple[Tensor, Tensor]:
    tensors = list(dict.fromkeys(load.tensor for load in generic.loads)) if generic else []
    if len(tensors) != 2:
        raise _DeclineError("a Winograd layer is incomplete")
    return tensors[0], tensors[1]


def _buffer(view: ir.Value) -> Buffer:
    if (found := memref.read_strides(view)) is None:
        raise _DeclineError("a buffer has no static strides")
    flat, layout, start = found
    return Buffer(flat, layout, dtype_of(flat.type.element_type), start)


def _fill_nest(op: ir.Operation) -> Nest:
    constant, buffer = read_literal(op.operands[0]), _buffer(op.operands[1])
    if constant is None:
        raise _DeclineError("a fill's value is computed")
    shape = buffer.layout.shape
    return Nest.over(LoopSpace.of(shape), buffer.at(*affine.loops(len(shape))), constant).merged()
