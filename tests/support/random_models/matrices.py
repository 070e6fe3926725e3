"""Random matrix products and reductions, with what NumPy makes of them in float64."""

import numpy as np

from support.models import attributes, constant, graph, tensor
from support.sweeps import pick

EXTENTS = [1, 1, 2, 3, 7, 16, 17, 31, 64, 100, 259]


def matmul(generator, seed):
    rows, inner, columns = generator.choice(EXTENTS, 3)
    batches = pick(generator, [([], []), ([3], []), ([], [2]), ([2, 1], [3]), ([2], [2])])
    left, right = pick(generator, [("a", "w_b"), ("a", "w_b"), ("a", "b"), ("w_a", "b")])
    element = pick(generator, ["float", "float", "float", "double", "int32"])
    shapes = {left: [*batches[0], rows, inner], right: [*batches[1], inner, columns]}
    inputs = ", ".join(tensor(name, shape, element) for name, shape in shapes.items())
    case = graph(inputs, f"y = MatMul ({left}, {right})", seed=seed)
    arrays = case.feeds | case.weights
    expected = (arrays[left].astype(np.float64) @ arrays[right]).astype(arrays[left].dtype)
    return case, {"y": expected}


def reduction(generator, seed):
    shape = generator.choice(EXTENTS[:-2], generator.integers(1, 5))
    axes = generator.permutation(len(shape))[: generator.integers(1, len(shape) + 1)]
    kind, keep = pick(generator, ["Sum", "Max", "Min"]), pick(generator, [0, 1])
    element = pick(generator, ["float", "float", "double", "int32", "int64"])
    nodes = f"{constant('axes', axes)}  y = Reduce{kind} {attributes(keepdims=keep)} (x, axes)"
    case = graph(tensor("x", shape, element), nodes, seed=seed)
    source = case.feeds["x"]
    expected = getattr(source.astype(np.float64), kind.lower())(tuple(axes), keepdims=bool(keep))
    return case, {"y": np.asarray(expected, source.dtype)}
