"""Writes an algorithm on the layers that have a tuned one, in place of the passes' estimates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from mlir import ir

from stepwell.dialects.algorithms import attention
from stepwell.dialects.views.contraction import Contraction, Convolution
from stepwell.passes.algorithm import Algorithm, layer_key
from stepwell.passes.base import Pass
from stepwell.passes.graph.rewriting import constant_values, main_function, reductions
from stepwell.passes.graph.winograd import winograd_shape
from stepwell.passes.space import Space
from stepwell.passes.target_info import target_info


@dataclass(frozen=True)
class Layer:
    """A contraction of @main, before any pass has chosen how to compute it."""

    op: ir.Operation
    key: str
    space: Space[Algorithm]


@dataclass(frozen=True)
class ChooseAlgorithms(Pass):
    """`winograd`, `pack-weights` and `split-reductions` follow the attributes, and remove them."""

    name = "choose-algorithms"
    choose: Callable[[Layer], Algorithm | None] | None = field(default=None, repr=False)

    def apply(self, module: ir.Module) -> None:
        if self.choose is None:
            return
        for layer in layers(module):
            if algorithm := self.choose(layer):
                algorithm.attach_to(layer.op)


def layers(module: ir.Module, with_winograd: bool = True) -> Iterator[Layer]:
    main, target = main_function(module), target_info(module)
    constants = constant_values(main)
    for op, generic in reductions(main):
        if (contraction := Contraction.of(generic)) is None or op.result in constants:
            continue
        if attention.ATTRIBUTE in generic.attributes:
            continue
        convolution = Convolution.of(generic) if with_winograd else None
        shape = winograd_shape(convolution, constants, target) if convolution else None
        if space := target.algorithm_space(contraction, constants, shape):
            yield Layer(op, layer_key(generic, constants), space)
