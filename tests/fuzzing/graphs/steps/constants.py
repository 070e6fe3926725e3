"""Work on weights alone, and computed tensors in the places where weights usually are."""

import numpy as np
import onnx

from fuzzing.graphs.growth import FLOAT
from fuzzing.graphs.steps import arithmetic, movement, windows
from fuzzing.graphs.terms import of_a_winograd_layer
from fuzzing.graphs.values import require


def from_a_weight(g):
    """The steps that follow go on from it, so their results may be constants too."""
    x = g.operand(range(5))
    if g.one_in(3):
        fill = onnx.numpy_helper.from_array(np.ones(1, x.dtype))
        return g.node("ConstantOfShape", g.constant(x.shape), value=fill, exact=True)
    g.in_scope.append(weight := g.parameter(x.shape, x.dtype, fed=False))
    return g.pick([arithmetic.binary, movement.transpose, movement.concat])(g, weight)


def with_derived_weights(g):
    x = g.operand((2, 3), FLOAT)
    weight = g.parameter([g.pick([8, 17, 3]), x.shape[-1]], scale=0.3, fed=False)
    weight = g.pick([arithmetic.activation, movement.slice_, arithmetic.binary])(g, weight)
    return g.node("MatMul", x, g.node("Transpose", weight))


def gram(g):
    x = g.operand((2, 3, 4), kinds="f")
    require(x.dtype.itemsize >= 4)
    flipped = g.node("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    return windows.followed(g, g.node("MatMul", *g.pick([(x, flipped), (flipped, x)])))


def as_filters(g):
    filters = windows.image(g, dtype=FLOAT)
    require(0 < filters.array.size < 3000)
    op, channels = g.pick([("Conv", filters.shape[1]), ("ConvTranspose", filters.shape[0])])
    sizes = [taps + g.pick([0, 1, 4]) for taps in filters.shape[2:]]
    image = g.partner([1, channels, *sizes], FLOAT, 0.3)
    strides = [g.pick([1, 2]) for _ in sizes]
    return windows.followed(
        g, g.node(op, image, filters, strides=strides, terms=of_a_winograd_layer)
    )


def shape_arithmetic(g):
    x = g.operand((2, 3, 4))
    require(x.is_exact and x.array.size)
    extent = g.node("Gather", g.node("Shape", x), g.constant([g.integer(0, x.rank - 1)]))
    return g.node("Reshape", x, g.node("Concat", extent, g.constant([-1]), axis=0))


STEPS = [from_a_weight, from_a_weight, with_derived_weights, gram, as_filters, shape_arithmetic]
