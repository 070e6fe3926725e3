"""A graph that grows node by node. Each node is checked and refereed as it is added."""

import contextlib
import functools
import itertools
import math

import numpy as np
import onnx
from hypothesis import strategies

from fuzzing.graphs.refereeing import (
    UnfitError,
    Value,
    node_referee,
    require,
    shadows_of,
)

FLOAT = np.dtype("float32")
EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 11, 13, 16, 17, 31]
_MOST_ELEMENTS = 40_000
# Of exact operands, these give exact results.
_MOVES = {
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "Identity", "Pad"),
    *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu"),
    *("Abs", "Clip", "GlobalMaxPool", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin"),
    *("Relu", "TopK", "Unsqueeze", "Where"),
}
_integers = functools.cache(strategies.integers)
_PLAIN = str, onnx.TensorProto
_JUMPS = {"Floor", "Round", "Sign"}


class Growth:
    """Every choice is a draw from Hypothesis, and the first option is the simplest."""

    def __init__(self, draw, opset, seed):
        self.draw, self.opset, self._seed = draw, opset, seed
        self.nodes, self.inputs, self.weights = [], [], []
        self.computed = []
        self.in_scope = []
        """What a step may take as its operand."""
        self.jumps = []
        """The nodes whose results are no continuous function of a float."""
        self.is_in_body = False
        self._numbers = itertools.count()

    # Choices

    def integer(self, least, most):
        require(least <= most)
        return self.draw(_integers(least, most))

    def pick(self, options):
        return options[self.integer(0, len(options) - 1)]

    def one_in(self, count):
        return self.integer(1, count) == count

    def axis(self, value):
        """Counted from the end at times, where the opset allows that."""
        axis = self.integer(0, value.rank - 1)
        return axis - value.rank if self.opset >= 11 and self.one_in(3) else axis

    def permutation(self, count):
        return self.pick(list(itertools.permutations(range(count))))

    def shape(self, rank):
        shape = [self.pick(EXTENTS[: len(EXTENTS) - max(0, rank - 2) * 2]) for _ in range(rank)]
        if rank and self.one_in(25):
            shape[self.integer(0, rank - 1)] = 0
        return shape

    def random(self):
        """For data, which there is too much of to draw."""
        return np.random.default_rng([self._seed, len(self.inputs), len(self.weights)])

    # Operands

    def operand(self, ranks=(2, 0, 1, 3, 4), dtype=None, kinds="fiub", exact=False, new=None):
        """Mostly the latest value that suits. `new` gives the shape of an input, if none does."""
        suited = [
            value
            for value in reversed(self.in_scope)
            if value.rank in ranks
            and (value.dtype == dtype if dtype else value.dtype.kind in kinds)
            and (value.is_exact or not exact)
        ]
        if suited:
            return suited[self.pick([0, 0, 0, 0, 1, 2, 3]) % len(suited)]
        shape = new() if new else self.shape(self.pick(ranks))
        default = {"f": FLOAT, "i": "int32", "u": "uint8", "b": "bool"}[kinds[0]]
        self.in_scope.append(fresh := self.input(self.data(shape, dtype or default)))
        return fresh

    def partner(self, shape, dtype, scale=1.0):
        """A second operand: a weight, a tensor that is there already, or an input."""
        earlier = [v for v in self.in_scope if (v.shape, v.dtype) == (tuple(shape), dtype)]
        if earlier and self.one_in(2):
            return self.pick(earlier)
        return self.parameter(shape, dtype, scale, fed=self.one_in(4))

    def parameter(self, shape, dtype=FLOAT, scale=1.0, fed=None):
        """Mostly a weight, which is often shared with an earlier layer."""
        shape, dtype = tuple(shape), np.dtype(dtype)
        shared = [w for w in self.weights if (w.shape, w.dtype, w.name[0]) == (shape, dtype, "w")]
        if shared and self.one_in(2):
            return self.pick(shared)
        array = self.data(shape, dtype, scale)
        return (
            self.input(array) if (self.one_in(10) if fed is None else fed) else self.weight(array)
        )

    def data(self, shape, dtype, scale=1.0):
        require(math.prod(shape) <= 4 * _MOST_ELEMENTS)
        dtype, random = np.dtype(dtype), self.random()
        if dtype.kind == "f":
            return np.asarray(random.standard_normal(shape) * scale, dtype)
        if dtype.kind == "b":
            return np.asarray(random.integers(0, 2, shape), dtype)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.asarray(random.integers(max(low, -200), min(high, 300) + 1, shape), dtype)

    def input(self, array):
        self.inputs.append(value := Value(self.name("x"), np.asarray(array)))
        return value

    def weight(self, array, prefix="w"):
        self.weights.append(value := Value(self.name(prefix), np.asarray(array)))
        return value

    def constant(self, values, dtype=np.int64):
        """A weight that is never shared."""
        return self.weight(np.asarray(values, dtype), "c")

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    # Nodes

    def node(self, op, *operands, results=1, exact=False, floor=None, referee=None, **settings):
        """A setting becomes an attribute or a constant operand, as the opset has it.

        `exact` says that the arithmetic cannot round. `referee` takes the place of ONNX Runtime.
        """
        require(onnx.defs.has(op, self.opset))
        schema = onnx.defs.get_schema(op, self.opset)
        operands, attributes = self._arguments(schema, operands, settings)
        names = [each.name if each else "" for each in operands]
        node = onnx.helper.make_node(op, names, [self.name("t") for _ in range(results)])
        node.attribute.extend(itertools.starmap(onnx.helper.make_attribute, attributes.items()))
        operands = [each for each in operands if each]
        inferred = _inferred_shapes(schema, node, operands, self.opset)
        require(all(math.prod(shape) <= _MOST_ELEMENTS for shape in inferred if shape))
        require(not (referee and self.is_in_body))
        made = self.add(node, operands, not (exact or op in _MOVES), floor, referee)
        # Where the referee's shape is not the specification's, its values cannot be trusted.
        require(all(shape in (None, v.shape) for shape, v in zip(inferred, made, strict=True)))
        return made[0] if results == 1 else made

    def add(self, node, operands, rounds=True, floor=None, referee=None):
        referee = referee or node_referee(node, operands, self.opset, not self.is_in_body)
        with np.errstate(all="ignore"):
            arrays = [np.asarray(each) for each in referee(*(v.array for v in operands))]
            made = list(map(Value, node.output, arrays))
            are_floats = [each.dtype.kind == "f" for each in made]
            is_given_exact = all(each.is_exact for each in operands)
            if node.op_type in _JUMPS or not all(are_floats):
                require(is_given_exact)
                self.jumps += [node] * any(each.dtype.kind == "f" for each in operands)
            elif rounds or not is_given_exact:
                shadows = shadows_of(referee, operands, rounds, self.random(), floor)
                for value, own in zip(made, shadows, strict=True):
                    value.shadows = own
            require(all(map(_is_tame, made)))
        self.nodes.append(node)
        self.computed += made
        self.in_scope += made
        return made

    @contextlib.contextmanager
    def tentatively(self):
        lists = self.nodes, self.inputs, self.weights, self.computed, self.in_scope, self.jumps
        lengths = list(map(len, lists))
        try:
            yield
        except UnfitError:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]

    def _arguments(self, schema, operands, settings):
        operands, attributes = list(operands), {}
        formals = [each.name for each in schema.inputs]
        for name, value in settings.items():
            if value is None:
                continue
            if name in schema.attributes:
                attributes[name] = (
                    value if isinstance(value, _PLAIN) else np.asarray(value).tolist()
                )
                require(attributes[name] != [])
                continue
            require(name in formals)
            operands += [None] * (formals.index(name) + 1 - len(operands))
            dtype = getattr(value, "dtype", np.int64)
            operands[formals.index(name)] = self.constant(value, dtype)
        return operands, attributes


def _inferred_shapes(schema, node, operands, opset):
    """By ONNX's inference, which also checks the node. None where it cannot tell."""
    types = {each.name: each.type for each in operands}
    known = {v.name: onnx.numpy_helper.from_array(v.array) for v in operands if v.name[0] == "c"}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node, types, known, opset_imports=[onnx.helper.make_opsetid("", opset)]
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnfitError from error
    return [_known_shape(inferred.get(name)) for name in node.output]


def _known_shape(declared):
    if declared is None or not declared.tensor_type.HasField("shape"):
        return None
    extents = declared.tensor_type.shape.dim
    is_known = all(each.HasField("dim_value") for each in extents)
    return tuple(each.dim_value for each in extents) if is_known else None


def _is_tame(value):
    if value.array.size > _MOST_ELEMENTS or value.rank > 6:
        return False
    if value.dtype.kind != "f":
        return value.largest < 2**24
    return (value.largest == 0 or 1e-3 < value.largest < 1e4) and value.is_well_conditioned
