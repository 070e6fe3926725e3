"""The strategy for graphs with open dimensions."""

import hypothesis
from hypothesis import strategies

from fuzzing.graphs import steps
from fuzzing.graphs.generator import draw_settings, finished, first_input, outputs_of
from fuzzing.graphs.opened import steps as open_steps
from fuzzing.graphs.opened.graph import OpenGraph
from fuzzing.graphs.opened.lockstep import Lockstep

_STEPS = steps.STEPS + open_steps.STEPS


def _any_step(g):
    if step := g.pick([None, *_STEPS]):
        step(g)


@strategies.composite
def _steps(draw, lockstep):
    lockstep.leader.draw = draw
    lockstep.take(_any_step)


@strategies.composite
def open_graphs(draw, most_steps=3):
    lockstep = Lockstep(draw, *draw_settings(draw))
    lockstep.take(first_input)
    draw(strategies.lists(_steps(lockstep), min_size=1, max_size=most_steps))
    (leader := lockstep.leader).draw = draw
    hypothesis.assume(leader.nodes)
    names = [each.name for each in outputs_of(leader)]
    sized = [finished(g, [_values(g)[name] for name in names]) for g in lockstep.judged]
    lost = [g for g in lockstep.growths if g not in lockstep.judged]
    arrays = [{name: value.stored for name, value in _values(g).items()} for g in lost]
    vars(lockstep).clear()  # Hypothesis caches `_steps`, and so would keep every reference session
    graph = OpenGraph(sized, arrays, draw(strategies.integers(0, 999)))
    hypothesis.assume(graph.is_open)
    return graph


def _values(g):
    return {each.name: each for each in (*g.inputs, *g.weights, *g.computed)}
