"""If and Loop, whose bodies are grown like the graph round them."""

from dataclasses import replace

import numpy as np
import onnx

from fuzzing.graphs.graph import names_read
from fuzzing.graphs.growth import FLOAT
from fuzzing.graphs.steps import arithmetic, movement, products, windows
from fuzzing.graphs.values import SHADOWS, Value, require

_BODY_STEPS = [arithmetic.activation, arithmetic.binary, arithmetic.residual, products.softmax]
_BODY_STEPS += [movement.transpose, movement.slice_, movement.concat, movement.pad]
_BODY_STEPS += [products.matmul, windows.conv, windows.winograd_layer, arithmetic.reduction]


def _body(g, x):
    """Nodes that make a tensor like `x` from it and from what is in scope, and that tensor."""
    lists = g.nodes, g.computed, g.in_scope
    starts, was_in_body, g.is_in_body = list(map(len, lists)), g.is_in_body, True
    try:
        g.in_scope.append(x)
        for _ in range(g.integer(0, 2)):
            with g.tentatively():
                g.pick(_BODY_STEPS + STEPS * (not was_in_body))(g)
        return _conformed(g, g.operand(range(6), FLOAT), x), g.nodes[starts[0] :]
    finally:
        g.is_in_body = was_in_body
        for each, start in zip(lists, starts, strict=True):
            del each[start:]


def _conformed(g, y, x):
    if y.shape == x.shape:
        return g.node("Identity", y)
    require(y.array.size)
    flat = g.node("Reshape", y, shape=[-1])
    places = np.arange(x.array.size).reshape(x.shape) % y.array.size
    return g.node("Gather", flat, g.constant(places))


def _add(g, op, operands, results, run, **attributes):
    """`run` gives the results, from what stands for each value that the node or its bodies read."""
    names = [each.name if each else "" for each in operands]
    node = onnx.helper.make_node(op, names, [g.name("t") for _ in range(results)], **attributes)
    names = set(names_read([node]))
    read = [v for v in dict.fromkeys((*g.inputs, *g.weights, *g.in_scope)) if v.name in names]

    def evaluate(values):
        made = run(dict(zip(read, values, strict=True)))
        return [replace(value, name=name) for value, name in zip(made, node.output, strict=True)]

    return g.add(node, read, evaluate)[0]


def _stacked(rows):
    shadows = np.stack([each.shadows or [each.array] * SHADOWS for each in rows], 1)
    is_exact = all(each.is_exact for each in rows)
    coarse = np.stack([each.array if each.coarse is None else each.coarse for each in rows])
    array = np.stack([each.array for each in rows])
    return Value("", array, FLOAT, None if is_exact else list(shadows), coarse)


def _state(g):
    x = g.operand((2, 0, 1, 3, 4), FLOAT)
    require(0 < x.array.size <= 2000 and g.opset >= 11)
    return x


def branch(g):
    x, bodies, graphs = _state(g), [], {}
    for name in "then_branch", "else_branch":
        bodies.append(body := _body(g, x))
        graphs[name] = onnx.helper.make_graph(body[1], name, [], [body[0].info])
    result, nodes = bodies[not (flag := g.one_in(2))]

    def run(given):
        return [g.evaluated(nodes, result, given)]

    return _add(g, "If", [g.input(np.array(flag))], 1, run, **graphs)


def loop(g):
    x = _state(g)
    state = replace(x, name=g.name("s"))
    index, going, more = (Value.given(g.name("s"), each) for each in (0, True, True))
    result, nodes = _body(g, state)
    outputs, trips = [more.info, result.info], g.pick([2, 1, 3])
    if stops := g.one_in(3):
        last = g.constant(g.integer(0, 2))
        ending = [onnx.helper.make_node("Less", [index.name, last.name], [more.name])]
    else:
        ending = [onnx.helper.make_node("Identity", [going.name], [more.name])]
        if g.one_in(2):
            row = replace(x, name=g.name("s"))
            ending.append(onnx.helper.make_node("Identity", [state.name], [row.name]))
            outputs.append(row.info)

    def run(given):
        states = [given[x]]
        for _ in range(min(trips, last.array + 1) if stops else trips):
            states.append(g.evaluated(nodes, result, given | {state: states[-1]}))
        return [states[-1], _stacked(states[:-1])][: len(outputs) - 1]

    formals = [index.info, going.info, state.info]
    body = onnx.helper.make_graph(nodes + ending, "body", formals, outputs)
    operands = [g.constant(trips), g.constant(True, bool) if stops else None, x]
    return _add(g, "Loop", operands, len(outputs) - 1, run, body=body)


STEPS = [branch, loop, loop]
