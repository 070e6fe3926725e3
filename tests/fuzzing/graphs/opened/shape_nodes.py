"""Computes a list of sizes inside the model, as exporters write it: Shape, Gather, Mul, Concat."""

import functools
import itertools

import numpy as np
import onnx


class ShapeNodes:
    """Everything here is a tuple with a number for each size at which the graph is judged."""

    def __init__(self, opset, random):
        self.nodes, self.constants, self.fed = [], [], {}
        """`fed` has the arrays of each input that stands for what no shape tells."""
        self._opset, self._random = opset, random
        self._extents, self._shapes = [], {}
        self._numbers = itertools.count()

    def offer(self, name, shapes):
        """A tensor whose shape the nodes from now on may read."""
        self._extents += [(name, *each) for each in enumerate(zip(*shapes, strict=True))]

    def compute(self, name, arrays):
        """Of int64 scalars, or lists of one length."""
        if not arrays[0].ndim:
            self._node("Reshape", self._element(tuple(map(int, arrays))), self._list(), name=name)
        else:
            columns = zip(*(each.tolist() for each in arrays), strict=True)
            self._node("Concat", *map(self._element, columns), axis=0, name=name)

    def _element(self, wanted):
        if len(set(wanted)) == 1:
            return self._list(wanted[0])
        extents = [each for each in self._extents if len(set(each[2])) > 1]
        self._random.shuffle(extents)
        for count in 1, 2, 3:
            for factors in itertools.islice(itertools.combinations(extents, count), 300):
                product = np.prod([each[2] for each in factors], axis=0)
                if step := _step_between(product, np.array(wanted)):
                    read = itertools.starmap(self._extent, factors)
                    total = functools.reduce(functools.partial(self._node, "Mul"), read)
                    return self._node(step[0], total, self._list(step[1])) if step[0] else total
        self.fed[name := self._name()] = [np.array([each], np.int64) for each in wanted]
        return name

    def _extent(self, tensor, axis, _):
        if self._opset >= 15 and self._random.random() < 0.2:
            return self._node("Shape", tensor, start=axis, end=axis + 1)
        if tensor not in self._shapes:
            self._shapes[tensor] = self._node("Shape", tensor)
        if self._opset >= 10 and self._random.random() < 0.2:
            return self._node("Slice", self._shapes[tensor], self._list(axis), self._list(axis + 1))
        scalar = self._node("Gather", self._shapes[tensor], self._constant(np.int64(axis)))
        if self._opset >= 13:
            return self._node("Unsqueeze", scalar, self._list(0))
        return self._node("Unsqueeze", scalar, axes=[0])

    def _list(self, *numbers):
        return self._constant(np.array(numbers, np.int64))

    def _constant(self, array):
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(array), name := self._name()))
        return name

    def _node(self, op, *operands, name=None, **attributes):
        name = name or self._name()
        self.nodes.append(onnx.helper.make_node(op, operands, [name], **attributes))
        return name

    def _name(self):
        return f"size{next(self._numbers)}"


def _step_between(given, wanted):
    """An operator and its other operand. The operator is None where none is needed."""
    if (given == wanted).all():
        return None, None
    at = given.argmax()
    candidates = {
        "Add": (np.add, wanted[at] - given[at]),
        "Mul": (np.multiply, wanted[at] // max(1, given[at])),
        "Div": (np.floor_divide, max(1, given[at] // max(1, wanted[at]))),
    }
    fits = ((op, n) for op, (f, n) in candidates.items() if (f(given, n) == wanted).all())
    return next(fits, None)
