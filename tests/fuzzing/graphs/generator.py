"""The strategy for graphs."""

import hashlib
from dataclasses import dataclass

import onnx
from hypothesis import strategies

from fuzzing.graphs.growth import Growth, names_read
from fuzzing.graphs.steps import STEPS, arithmetic, products, windows

OPSETS = [19, 19, 21, 17, 13, 13, 18, 23, 11, 12, 10, 9, 7]
_FIRST_TYPES = ["float32"] * 16 + [
    "float64",
    "float64",
    "float16",
    "bool",
    *arithmetic.INTEGERS[:4],
]


@dataclass
class Graph:
    model: onnx.ModelProto
    feeds: dict
    expected: dict
    bears_tensor_cores: bool
    """Whether rounding to tf32 or float16 leaves its outputs within their tolerance."""

    @property
    def digest(self):
        """Of its nodes and shapes. Graphs that differ only in their data are one."""
        graph = self.model.graph
        parts = [each.SerializeToString() for each in (*graph.node, *graph.input, *graph.output)]
        parts += [w.raw_data if w.name[0] == "c" else b"%a" % w.dims for w in graph.initializer]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:20]


@strategies.composite
def _steps(draw, g):
    g.draw = draw
    with g.tentatively():
        g.pick(STEPS)(g)


@strategies.composite
def graphs(draw, most_steps=5):
    """Each step is an element of a list, so Hypothesis can drop any of them."""
    g = Growth(draw, draw(strategies.sampled_from(OPSETS)), draw(strategies.integers(0, 99)))
    shapes = [lambda g: g.shape(g.integer(0, 4)), windows.image_shape, products.rows_shape]
    shape = g.pick([*shapes, windows.image_shape])(g)
    g.in_scope.append(first := g.input(g.data(shape, g.pick(_FIRST_TYPES))))
    draw(strategies.lists(_steps(g), min_size=2, max_size=most_steps))
    g.draw = draw
    if not g.nodes:
        g.node("Identity", first)
    outputs = _outputs(g)
    bearing = not g.jumps and all(each.bears_tensor_cores for each in g.computed)
    return Graph(*g.model(outputs), {each.name: each.array for each in outputs}, bearing)


def _outputs(g):
    """What no node reads, and at times an intermediate or an input."""
    read = set(names_read(g.nodes))
    outputs = [each for each in g.computed if each.name not in read]
    if len(outputs) > 1 and g.one_in(10):
        del outputs[0]  # which leaves dead nodes
    for _ in range(g.pick([0, 0, 1, 2])):
        outputs.insert(0, g.pick(g.computed * 4 + g.inputs[:1]))
    return list(dict.fromkeys(outputs))
