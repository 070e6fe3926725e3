"""Rounds what tensor cores will read, in the IR, so that any later stage computes the same."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mlir import ir

from stepwell.dialects.builtin import FLOAT16, FLOAT32, INT32, before, erase_unused, users
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Concat, Load, Pad, Tensor, read_movement
from stepwell.dialects.linalg import Generic, compute
from stepwell.dialects.scalar import Apply, Const, Expr, compare, rewrite, select
from stepwell.dialects.targets.device import Gpu
from stepwell.dialects.views.contraction import Contraction, Convolution
from stepwell.passes.base import Pass
from stepwell.passes.cuda.gemm import Gemm
from stepwell.passes.fusion.fuse_kernels import FuseKernels
from stepwell.passes.graph.rewriting import constant_values, main_function, replace_result

_DROPPED_BITS = 13  # of float32's 23, which leaves tf32 the 10 that float16 has


@dataclass(frozen=True)
class NarrowOperands(Pass):
    """Store the operands of matrix products as float16, or rounded to tf32. Sums stay float32.

    Tensor cores would truncate to tf32 by themselves, but that bias grows from layer to layer.
    At fp16, what convolutions leave in memory is narrowed too, which halves the traffic.
    """

    name = "narrow-operands"

    def apply(self, module: ir.Module) -> None:
        main, precision = main_function(module), Gpu.of(module).precision
        if precision == "fp32":
            return
        constants = constant_values(main)
        generics = {
            op: generic
            for op in main.graph_operations
            if (generic := Generic.of(op)) and op.result not in constants
        }
        products = {op for op, generic in generics.items() if _is_matrix_product(generic)}
        stored = {leaf for op in products for x in generics[op].loads for leaf in _leaves(x.tensor)}
        if precision == "fp16":
            results = FuseKernels().kernel_results(main)
            stored |= {t for t, anchor in results.items() if Convolution.of(anchor)}
        # Any other reader shares the narrow copy, so that the wide one is never stored.
        shared = {
            t for t in stored if t.dtype == FLOAT32 and t.producer in generics and _stays_inside(t)
        }
        narrowing = _Narrowing(_to_float16 if precision == "fp16" else _to_tf32)
        narrowing.rewrite(generics, lambda op, t: op in products or shared.issuperset(_leaves(t)))
        erase_unused(main.block)


class _Narrowing:
    def __init__(self, narrow: Callable[[Expr], Expr]) -> None:
        self._narrow = narrow
        self._copies: dict[Tensor, Tensor] = {}

    def rewrite(
        self, generics: dict[ir.Operation, Generic], wants: Callable[[ir.Operation, Tensor], bool]
    ) -> None:
        """From the last op back, so that each still finds the operands that it was read with."""
        for op, generic in reversed(generics.items()):
            chosen = {load.tensor for load in generic.loads if wants(op, load.tensor)}
            if chosen:
                with before(op):
                    replace_result(op, self._reading_copies(generic, chosen).build())

    def _reading_copies(self, generic: Generic, chosen: set[Tensor]) -> Generic:
        def read(node: Expr) -> Expr:
            if isinstance(node, Load) and node.tensor in chosen:
                return cast(self._copy(node.tensor)[node.indices], node.dtype)
            return node

        return replace(generic, body=rewrite(generic.body, read))

    def _copy(self, tensor: Tensor) -> Tensor:
        """Made right after its original, and beneath any view, so it fuses with the producer."""
        if tensor not in self._copies:
            op = tensor.producer
            place = (
                ir.InsertionPoint.after(op)
                if op
                else ir.InsertionPoint.at_block_begin(tensor.value.owner)
            )
            with place, op.location if op else ir.Location.current:
                self._copies[tensor] = self._build_copy(tensor)
        return self._copies[tensor]

    def _build_copy(self, tensor: Tensor) -> Tensor:
        match movement := read_movement(tensor.producer):
            case None:
                return compute(tensor.shape, lambda at: self._narrow(tensor[at]))
            case Concat(sources):
                return replace(movement, sources=tuple(map(self._copy, sources))).build()
            case Pad(source, low, high, fill):
                narrow = self._copy(source)
                return Pad(narrow, low, high, Const(fill.value, narrow.dtype)).build()
        return replace(movement, source=self._copy(movement.source)).build()


def _is_matrix_product(generic: Generic) -> bool:
    gemm = Gemm.planned_for(generic) if Contraction.of(generic) else None
    return gemm is not None and gemm.is_matrix_product and not gemm.is_integer


def _leaves(tensor: Tensor) -> list[Tensor]:
    """The tensors that `tensor` is a view of, or itself."""
    movement = read_movement(tensor.producer)
    if movement is None:
        return [tensor]
    sources = movement.sources if isinstance(movement, Concat) else [movement.source]
    return [leaf for source in sources for leaf in _leaves(source)]


def _stays_inside(tensor: Tensor) -> bool:
    """Whether only generics read it, through any views: no output is ever narrowed."""
    return all(
        _stays_inside(Tensor.of(user.result))
        if read_movement(user)
        else user.name == "linalg.generic"
        for user in users(tensor.value)
    )


def _to_float16(value: Expr) -> Expr:
    return cast(value, FLOAT16)


def _to_tf32(value: Expr) -> Expr:
    """To the nearest, by adding half of the last kept bit. That would carry out of a NaN."""
    bits = Apply("arith.bitcast", (value,), INT32)
    rounded = (bits + (1 << _DROPPED_BITS - 1)) & -(1 << _DROPPED_BITS)
    return select(compare("ne", value, value), value, Apply("arith.bitcast", (rounded,), FLOAT32))
