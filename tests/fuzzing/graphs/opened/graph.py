"""One model with open dimensions, from the graphs that were grown at each size."""

import functools
import hashlib
import random
from dataclasses import dataclass, replace

import numpy as np
import onnx

from fuzzing.graphs.graph import names_read
from fuzzing.graphs.opened.lockstep import with_open_bodies
from fuzzing.graphs.opened.shape_nodes import ShapeNodes
from fuzzing.graphs.opened.sizes import typical_size
from fuzzing.graphs.references import model_of

_LONGEST_SHAPE = 12
_MOST_ELEMENTS = 200_000


@dataclass(frozen=True, repr=False)  # or Hypothesis would print every array
class OpenGraph:
    sized: list
    """A `Graph` for each size that is judged."""
    lost: list
    """For each other size, the arrays of the tensors that it had when it was lost, by name."""
    style: int
    """The seed of how the model is written, and of its typical sizes."""

    bears_tensor_cores = False

    @property
    def nodes(self):
        return self.sized[0].nodes

    @property
    def inputs(self):
        return [value for graph in self.sized for value in graph.inputs]

    @property
    def outputs(self):
        return self.sized[0].outputs

    @property
    def flavours(self):
        return self.sized[0].flavours

    @property
    def is_finite(self):
        return all(graph.is_finite for graph in self.sized)

    @property
    def model(self):
        return self._written.model

    @property
    def typical(self):
        return self._written.typical

    @property
    def is_open(self):
        return any(len({a.shape for a in each}) > 1 for each in self._written.fed.values())

    @property
    def calls(self):
        """The feeds for each of `sized`."""
        fed = self._written.fed
        return [dict(zip(fed, arrays, strict=True)) for arrays in zip(*fed.values(), strict=True)]

    @property
    def feeds(self):
        """Of every call, to be saved: `0/x` is the first call's `x`."""
        calls = enumerate([*self.calls, *self.doubtful_calls])
        return {f"{n}/{name}": array for n, feeds in calls for name, array in feeds.items()}

    @functools.cached_property
    def doubtful_calls(self):
        """Those that the model may not take: the lost sizes, and one with a dimension changed."""
        calls = [*map(self._call_at, self.lost), self._changed_call()]
        return [each for each in calls if each]

    @property
    def digest(self):
        parts = [each.SerializeToString() for each in self.model.graph.input]
        return hashlib.sha256(b"".join([self.sized[0].digest.encode(), *parts])).hexdigest()[:20]

    def without(self, node):
        position = next(n for n, each in enumerate(self.nodes) if each is node)
        return replace(self, sized=[each.without(each.nodes[position]) for each in self.sized])

    @functools.cached_property
    def _written(self):
        return _Writer(self.sized, random.Random(self.style))

    def _call_at(self, arrays):
        """An input that came later follows the dimensions that it was seen to be equal to."""
        known = {}
        for name, values in _by_name(self.sized).items():
            if name in arrays:
                known |= zip(_columns(values), arrays[name].shape, strict=False)
        return self._resized(lambda name, axis, column: known.get(column, column[0]), arrays)

    def _changed_call(self):
        source = random.Random(self.style)
        dimensions = sorted(set(self._written.names.values()))
        changed, size = source.choice(dimensions or [None]), source.choice([0, 1, 1, 2, 5, 19])
        names = self._written.names
        return self._resized(
            lambda name, axis, column: size if names[name, axis] == changed else column[0], {}
        )

    def _resized(self, extent, given):
        feeds = {}
        for name, arrays in self._written.fed.items():
            columns = enumerate(_columns(arrays))
            shape = [extent(name, n, c) if len(set(c)) > 1 else c[0] for n, c in columns]
            if np.prod(shape) > _MOST_ELEMENTS:
                return None
            own = given.get(name, arrays[0])
            feeds[name] = np.resize(own, shape) if own.size else np.zeros(shape, own.dtype)
        return feeds


class _Writer:
    def __init__(self, sized, source):
        self._source, self._first, self._values = source, sized[0], _by_name(sized)
        self._sizes = ShapeNodes(self._first.opset, source)
        self._weights, self.fed = [], {}
        """The arrays of each input, by size."""
        self.names, self.typical = {}, {}
        """The name of each open dimension, by its input and its axis; and hints by name."""
        self._write_nodes()
        self.fed |= self._sizes.fed
        naming = source.choice(["shared"] * 4 + ["distinct", "mixed", "none"])
        inputs = [self._input(name, arrays, naming) for name, arrays in self.fed.items()]
        outputs = [self._output(each) for each in self._first.outputs]
        weights = self._weights + self._sizes.constants
        self.model = model_of(self._sizes.nodes, inputs, outputs, self._first.opset, weights)

    def _write_nodes(self):
        first = self._first
        for value in first.used(first.inputs):
            self._feed(value.name)
        waiting = {each.name for each in first.weights}
        for node in first.nodes:
            for name in dict.fromkeys(each for each in names_read([node]) if each in waiting):
                waiting.remove(name)
                self._write_weight(name)
            self._sizes.nodes.append(with_open_bodies(node))
            for name in node.output:
                self._sizes.offer(name, [each.shape for each in self._values[name]])

    def _write_weight(self, name):
        first, *others = arrays = [each.stored for each in self._values[name]]
        has_one_shape = all(each.shape == first.shape for each in others)
        is_a_shape = first.dtype == np.int64 and first.ndim < 2 and first.size <= _LONGEST_SHAPE
        if has_one_shape and all(each.tobytes() == first.tobytes() for each in others):
            self._weights.append(onnx.numpy_helper.from_array(first, name))
        elif has_one_shape and is_a_shape and name[0] == "c" and self._source.random() < 0.9:
            self._sizes.compute(name, arrays)
        else:
            self._feed(name)

    def _feed(self, name):
        self.fed[name] = [each.stored for each in self._values[name]]
        self._sizes.offer(name, [each.shape for each in self.fed[name]])

    def _input(self, name, arrays, naming):
        shape = []
        for axis, column in enumerate(_columns(arrays)):
            if len(set(column)) == 1:
                shape.append(column[0])
                continue
            is_shared = naming == "shared" or (naming == "mixed" and self._source.random() < 0.5)
            own = "n" + "_".join(map(str, column)) if is_shared else f"{name}_{axis}"
            self.names[name, axis] = own
            shape.append(None if naming == "none" else own)
            if naming != "none" and (size := typical_size(column, self._source)):
                self.typical.setdefault(own, size)
        element = onnx.helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
        return onnx.helper.make_tensor_value_info(name, element, shape)

    def _output(self, value):
        if value.name in self.fed:
            shape = [self.names.get((value.name, n), each) for n, each in enumerate(value.shape)]
        else:
            shape = [None] * value.rank
        return onnx.helper.make_tensor_value_info(
            value.name, value.type.tensor_type.elem_type, shape
        )


def _by_name(sized):
    listed = ([*each.inputs, *each.weights, *each.computed] for each in sized)
    return {values[0].name: values for values in zip(*listed, strict=True)}


def _columns(tensors):
    """For each axis, its extent at each size."""
    return list(zip(*(each.shape for each in tensors), strict=True))
