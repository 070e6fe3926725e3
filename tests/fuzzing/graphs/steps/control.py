"""If and Loop, whose bodies are grown like the graph round them."""

import numpy as np
import onnx

from fuzzing.graphs.graph import names_read
from fuzzing.graphs.growth import FLOAT
from fuzzing.graphs.refereeing import Value, require
from fuzzing.graphs.steps import arithmetic, movement, products, windows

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


def _add(g, op, operands, results, **attributes):
    names = [each.name if each else "" for each in operands]
    node = onnx.helper.make_node(op, names, [g.name("t") for _ in range(results)], **attributes)
    read = set(names_read([node]))
    seen = {v.name: v for v in (*g.inputs, *g.weights, *g.in_scope) if v.name in read}
    return g.add(node, list(seen.values()), floor=windows.noise)[0]


def _state(g):
    x = g.operand((2, 0, 1, 3, 4), FLOAT)
    require(0 < x.array.size <= 2000 and g.opset >= 11)
    return x


def branch(g):
    x, bodies = _state(g), {}
    for name in "then_branch", "else_branch":
        result, nodes = _body(g, x)
        bodies[name] = onnx.helper.make_graph(nodes, name, [], [result.info])
    return _add(g, "If", [g.input(np.array(g.one_in(2)))], 1, **bodies)


def loop(g):
    x = _state(g)
    state = Value(g.name("s"), x.array, x.shadows)
    index, going, more = (Value(g.name("s"), np.array(each)) for each in (0, True, True))
    result, nodes = _body(g, state)
    outputs, trips = [more.info, result.info], g.pick([2, 1, 3])
    if stops := g.one_in(3):
        last = g.constant(g.integer(0, 2))
        nodes.append(onnx.helper.make_node("Less", [index.name, last.name], [more.name]))
    else:
        nodes.append(onnx.helper.make_node("Identity", [going.name], [more.name]))
        if g.one_in(2):
            row = Value(g.name("s"), x.array)
            nodes.append(onnx.helper.make_node("Identity", [state.name], [row.name]))
            outputs.append(row.info)
    body = onnx.helper.make_graph(nodes, "body", [index.info, going.info, state.info], outputs)
    operands = [g.constant(trips), g.constant(True, bool) if stops else None, x]
    return _add(g, "Loop", operands, len(outputs) - 1, body=body)


STEPS = [branch, loop, loop]
