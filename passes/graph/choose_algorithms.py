"""Notes an algorithm on the layers that have a tuned one, in place of the passes' estimates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from mlir import ir

from stepwell.dialects.contraction import Contraction, Convolution
from stepwell.dialects.device import Gpu
from stepwell.passes.algorithm import Algorithm, layer_key
from stepwell.passes.base import Pass
from stepwell.passes.cpu.algorithm_space import CpuAlgorithms
from stepwell.passes.cuda.algorithm_space import GpuAlgorithms
from stepwell.passes.graph.rewriting import constant_values, main_function, reductions
from stepwell.passes.graph.winograd import winograd_shape
from stepwell.passes.space import Space


@dataclass(frozen=True)
class Layer:
    """A contraction of @main, before any pass has chosen how to compute it."""

    op: ir.Operation
    key: str
    space: Space[Algorithm]


@dataclass(frozen=True)
class ChooseAlgorithms(Pass):
    """`winograd`, `pack-weights` and `split-reductions` follow the notes, and remove them."""

    name = "choose-algorithms"
    choose: Callable[[Layer], Algorithm | None] | None = field(default=None, repr=False)

    def apply(self, module: ir.Module) -> None:
        if self.choose is None:
            return
        for layer in layers(module):
            if algorithm := self.choose(layer):
                algorithm.attach_to(layer.op)


def layers(module: ir.Module, with_winograd: bool = True) -> Iterator[Layer]:
    main = main_function(module)
    constants = constant_values(main)
    for op, generic in reductions(main):
        if (contraction := Contraction.of(generic)) is None or op.result in constants:
            continue
        convolution = Convolution.of(generic) if with_winograd else None
        shape = winograd_shape(convolution, constants, module) if convolution else None
        space = (
            GpuAlgorithms(generic, shape, module)
            if Gpu.is_attached_to(module)
            else CpuAlgorithms(contraction, constants, shape, module)
        )
        yield Layer(op, layer_key(generic, constants), space)
