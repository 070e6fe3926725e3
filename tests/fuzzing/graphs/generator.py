"""The strategy for graphs."""

import itertools

from hypothesis import strategies

from fuzzing.graphs.data import FLAVOURS
from fuzzing.graphs.graph import Graph, names_read
from fuzzing.graphs.growth import Growth
from fuzzing.graphs.steps import STEPS, arithmetic, products, windows

OPSETS = [19, 19, 21, 17, 13, 13, 18, 23, 11, 12, 10, 9, 7]
_MIXES = [[]] * 6 + [[each] for each in FLAVOURS] * 2 + [FLAVOURS, FLAVOURS[:2], FLAVOURS[2:]]
_FIRST_TYPES = (
    ["float32"] * 16
    + ["float64", "float64", "float16", "float16", "bool"]
    + arithmetic.INTEGERS[:4]
)


@strategies.composite
def _steps(draw, g):
    g.draw = draw
    with g.tentatively():
        if step := g.pick([None, *STEPS]):
            step(g)


@strategies.composite
def graphs(draw, most_steps=4):
    """Each step is an element of a list, so Hypothesis can drop any of them."""
    g = Growth(draw, *draw_settings(draw))
    first = first_input(g)
    draw(strategies.lists(_steps(g), min_size=2, max_size=most_steps))
    g.draw = draw
    if not g.nodes:
        g.node("Identity", first)
    return finished(g, outputs_of(g))


def draw_settings(draw):
    """The opset, the seed of the data, and its flavours."""
    opset, seed = draw(strategies.sampled_from(OPSETS)), draw(strategies.integers(0, 99))
    return opset, seed, draw(strategies.sampled_from(_MIXES))


def first_input(g):
    shapes = [lambda g: g.shape(g.integer(0, 4)), windows.image_shape, products.rows_shape]
    shape = g.pick([*shapes, windows.image_shape])(g)
    g.in_scope.append(first := g.input(g.data(shape, g.pick(_FIRST_TYPES))))
    return first


def finished(g, outputs):
    values = g.inputs, g.weights, g.computed
    is_finite = all(each.is_finite for each in itertools.chain(*values, g.in_bodies))
    bears = g.meets_tensor_cores and is_finite and not g.jumps and "outliers" not in g.flavours
    bears = bears and all(each.bears_tensor_cores for each in g.computed + g.in_bodies)
    return Graph(g.opset, g.nodes, *values, outputs, bears, is_finite, g.flavours)


def outputs_of(g):
    """What no node reads, and at times an intermediate or an input."""
    read = set(names_read(g.nodes))
    outputs = [each for each in g.computed if each.name not in read]
    if len(outputs) > 1 and g.one_in(10):
        del outputs[0]  # which leaves dead nodes
    for _ in range(g.pick([0, 0, 1, 2])):
        outputs.insert(0, g.pick(g.computed * 4 + g.inputs[:1]))
    return list(dict.fromkeys(outputs))
