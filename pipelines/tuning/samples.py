"""A kernel or a layer, cut out of its model as a module that a worker can compile and run."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from mlir import ir

from stepwell.dialects.algorithms import winograd_guard
from stepwell.dialects.builtin import INT8, create, dtype_of, free_values, producer
from stepwell.dialects.extents import Extent, bound, hint, parse, symbols_of
from stepwell.dialects.ir import func, memref
from stepwell.dialects.ir.func import Function, Roles
from stepwell.dialects.ir.size_rules import SizeRules, Sizes
from stepwell.dialects.ir.sizes import OPEN, index_value, symbols_in
from stepwell.dialects.ir.tensor import Pad, Tensor, tensor_type
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Index
from stepwell.dialects.targets.target import Target
from stepwell.passes.graph.outlining import Copier
from stepwell.pipelines.backends.survey import Call
from stepwell.pipelines.backends.units import kernel_module
from stepwell.runtime.memory import Array, round_up
from stepwell.runtime.program import TensorSpec

_MARGIN = 4096  # bytes on each side of a result, in which a stray write shows
_LARGEST_INTEGER = 9


@dataclass(frozen=True)
class KernelSample:
    text: str
    arrays: tuple[TensorSpec, ...]
    """Its inputs and weights."""
    index_limit: int | None = None
    """If the kernel gathers, its integers must be below this."""
    is_guarded: bool = False
    """Whether its floats must be positive and of one size, for Winograd's tiles to be safe."""
    small: "KernelSample | None" = None
    """Where extents are open: the same kernels at other sizes, at which they are checked too."""

    def random_arrays(self) -> dict[str, Array]:
        generator = np.random.default_rng(0)

        def drawn(spec: TensorSpec) -> Array:
            if spec.dtype.kind not in "iub" and self.is_guarded:
                return (1 + generator.random(spec.shape, np.float32)) / 8
            if spec.dtype.kind not in "iub":
                return generator.standard_normal(spec.shape, np.float32) / 4
            if self.index_limit is None:
                return generator.integers(1, _LARGEST_INTEGER, spec.shape, endpoint=True)
            return np.sort(generator.integers(0, self.index_limit, spec.shape))  # as tables are

        return {spec.name: drawn(spec).astype(spec.dtype, copy=False) for spec in self.arrays}


@dataclass(frozen=True)
class SampleSizes:
    """Of all the symbols of a model."""

    typical: Sizes
    small: Sizes | None

    @staticmethod
    def of(module: ir.Module) -> "SampleSizes":
        rules = SizeRules.of(func.functions(module)[func.MAIN])
        return SampleSizes(rules.typical(), rules.small())

    def both(self, sample_at: Callable[[Sizes], KernelSample]) -> KernelSample:
        typical = sample_at(self.typical)
        small = sample_at(self.small) if self.small else typical
        return typical if small == typical else replace(typical, small=small)


def kernel_sample(kernel: Function, call: Call, target: Target, sizes: Sizes) -> KernelSample:
    """Already planned: @main makes the one call, with the weights in its blob."""
    module, call = kernel_module(kernel, target), call.at(sizes)
    specs = [
        TensorSpec(f"operand{number}", each.dtype, (each.size // each.dtype.itemsize,))
        for number, each in enumerate(call.operands)
    ]
    main = Function.create(module, func.MAIN)
    blob_size = sum(
        round_up(s.size) for s, o in zip(specs, call.operands, strict=True) if not o.block
    )
    blob = main.add_argument(memref.bytes_type(blob_size))
    copied, roles = list[Roles](), list[Roles]()
    with ir.InsertionPoint(main.block):
        views = []
        for spec, operand, argument in zip(specs, call.operands, kernel.arguments, strict=False):
            if operand.block == 0:
                block, offset = blob, sum(round_up(each["size"]) for each in copied)
                copied.append({"name": spec.name, "offset": offset, "size": spec.size})
            else:
                offset = _MARGIN * operand.is_written
                block = main.add_argument(memref.bytes_type(size := spec.size + 2 * offset))
                kind = func.OUTPUT if operand.is_written else func.INPUT
                length = size // spec.dtype.itemsize
                roles.append({kind: spec.name, func.DTYPE: spec.dtype.name, func.SHAPE: [length]})
            lengths = () if argument.type.has_static_shape else spec.shape
            operands = [block, *map(index_value, (offset, *lengths))]
            views.append(create("memref.view", operands, [argument.type]).result)
        func.call(kernel.name, [*views, *map(index_value, call.sizes)])
    main.add_argument(memref.bytes_type(0))
    main.finish([], [{func.COPIED: copied}, *roles, {}])
    read = tuple(s for s, o in zip(specs, call.operands, strict=True) if not o.is_written)
    return KernelSample(
        str(module),
        read,
        _index_limit(kernel, dict(zip(map(repr, kernel.symbols), call.sizes, strict=True))),
        f"stepwell.{winograd_guard.ATTRIBUTE}" in str(kernel.op),
    )


def layer_sample(
    op: ir.Operation, constants: set[ir.Value], target: Target, sizes: Sizes
) -> KernelSample:
    """On tensors still. The pad of its image comes along, since Winograd widens that."""
    module = ir.Module.create()
    target.attach_to(module)
    copier = Copier(Function.create(module, func.MAIN))
    pads = [each for each in map(producer, free_values(op)) if each and Pad.of(each)]
    for each in *pads, op:
        copier.copy(each)
    specs = [
        TensorSpec(f"operand{number}", tensor.dtype, tensor.shape)
        for number, tensor in enumerate(map(Tensor.of, copier.sources))
    ]
    roles = [
        {func.WEIGHT: spec.name}
        if source in constants
        else {func.INPUT: spec.name, func.DTYPE: spec.dtype.name}
        for spec, source in zip(specs, copier.sources, strict=True)
    ]
    # A program learns its symbols from the shapes of its inputs.
    in_shapes = symbols_of(*(extent for spec in specs for extent in spec.shape))
    for text in sorted(s.text for s in in_shapes.union(symbols_in(copier.target.op))):
        specs.append(spec := TensorSpec(text, INT8, (parse(text),)))
        copier.target.add_argument(tensor_type(spec.shape, INT8))
        roles.append({func.INPUT: spec.name, func.DTYPE: INT8.name})
        module.operation.attributes[OPEN] = ir.UnitAttr.get()
    result = {func.OUTPUT: "result", func.DTYPE: dtype_of(op.result.type.element_type).name}
    copier.target.finish([copier.value(op.result)], roles, [result])
    bound_specs = (replace(s, shape=tuple(_number(n, sizes) for n in s.shape)) for s in specs)
    return KernelSample(str(module), tuple(bound_specs))


def _number(extent: Extent, sizes: Sizes) -> int:
    return max(0, hint(bound(extent, sizes)))


def _index_limit(kernel: Function, sizes: Sizes) -> int | None:
    """The shortest axis that is subscripted by data."""
    loads = [load for op in kernel.operations if (each := Generic.of(op)) for load in each.loads]
    extents = [
        max(1, _number(extent, sizes))
        for load in loads
        for index, extent in zip(load.indices, load.tensor.shape, strict=True)
        if not isinstance(index, Index)
    ]
    return min(extents, default=None)
