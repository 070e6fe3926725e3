"""A graph that grows node by node. Each node is checked and checked as it is added."""

import contextlib
import functools
import itertools
import math

import numpy as np
import onnx
from hypothesis import strategies

from fuzzing.graphs import data
from fuzzing.graphs.references import JUMPS, Evaluation, node_reference
from fuzzing.graphs.special_values import require_defined, with_special_values
from fuzzing.graphs.terms import RULES
from fuzzing.graphs.values import UnfitError, Value, require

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


class Growth:
    """Every choice is a draw from Hypothesis, and the first option is the simplest."""

    meets_tensor_cores = True

    def __init__(self, draw, opset, seed, flavours):
        self.draw, self.opset, self._seed, self.flavours = draw, opset, seed, flavours
        self.nodes, self.inputs, self.weights = [], [], []
        self.computed = []
        self.in_scope = []
        """What a step may take as its operand."""
        self.jumps = []
        """The nodes whose results are no continuous function of a float."""
        self.is_in_body = False
        self.in_bodies = []
        """What the bodies of If and Loop compute as they run."""
        self._recipes = {}
        self._noise = np.random.default_rng(seed)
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
        return self.opened(shape, "l" * rank)

    def opened(self, shape, roles):
        """Where a graph grows at several sizes, some of these differ between them.

        A role is a letter for each axis: batch, length or channels, or `.` for one that is fixed.
        """
        return shape

    def agreed(self, value):
        """What must be the same at every size, though it follows from the data."""
        return value

    def reused(self, values):
        """One of them, or None."""
        return self.pick(values) if values and self.one_in(2) else None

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
        return self.reused(earlier) or self.parameter(shape, dtype, scale, fed=self.one_in(4))

    def parameter(self, shape, dtype=FLOAT, scale=1.0, fed=None):
        """Mostly a weight, which is often shared with an earlier layer."""
        shape, dtype = tuple(shape), np.dtype(dtype)
        shared = [w for w in self.weights if (w.shape, w.dtype, w.name[0]) == (shape, dtype, "w")]
        if found := self.reused(shared):
            return found
        fed = self.one_in(10) if fed is None else fed
        return (self.input if fed else self.weight)(self.data(shape, dtype, scale, not fed))

    def data(self, shape, dtype, scale=1.0, is_weight=False):
        require(math.prod(shape) <= 4 * _MOST_ELEMENTS)
        dtype, random = np.dtype(dtype), self.random()
        if dtype.kind == "f":
            return data.floats(random, shape, dtype, scale, self.flavours, is_weight)
        if dtype.kind == "b":
            return np.asarray(random.integers(0, 2, shape), dtype)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.asarray(random.integers(max(low, -200), min(high, 300) + 1, shape), dtype)

    def input(self, array):
        self.inputs.append(value := Value.given(self.name("x"), array))
        return value

    def weight(self, array, prefix="w"):
        self.weights.append(value := Value.given(self.name(prefix), array))
        return value

    def constant(self, values, dtype=np.int64):
        """A weight that is never shared."""
        return self.weight(np.asarray(values, dtype), "c")

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    # Nodes

    def node(self, op, *operands, results=1, exact=False, terms=None, reference=None, **settings):
        """A setting becomes an attribute or a constant operand, as the opset has it.

        `exact` says that the arithmetic cannot round. `reference` takes the place of ONNX Runtime,
        and `terms` that of the operator's rule for the size of its terms.
        """
        require(onnx.defs.has(op, self.opset))
        schema = onnx.defs.get_schema(op, self.opset)
        operands, attributes = self._arguments(schema, operands, settings)
        names = [each.name if each else "" for each in operands]
        node = onnx.helper.make_node(op, names, [self.name("t") for _ in range(results)])
        node.attribute.extend(itertools.starmap(onnx.helper.make_attribute, attributes.items()))
        operands = [each for each in operands if each]
        inferred, dtypes = _inferred_types(schema, node, operands, self.opset)
        require(all(math.prod(shape) <= _MOST_ELEMENTS for shape in inferred if shape))
        has_open_end = op == "Slice" and reference is not None
        reference = reference or node_reference(node, operands, self.opset)
        rounds, terms = not (exact or op in _MOVES), terms or RULES.get(op)
        reference = with_special_values(node, reference)
        noise = self._noise, self.meets_tensor_cores
        evaluation = Evaluation(node, dtypes, reference, rounds, terms, *noise)

        def evaluate(values):
            require_defined(node, values)
            return evaluation(values)

        made = self.add(node, operands, evaluate)
        # Where the reference's shape is not the specification's, its values cannot be trusted.
        agree = (shape in (None, v.shape) for shape, v in zip(inferred, made, strict=True))
        require(all(agree) or has_open_end)
        if op in JUMPS or any(each.kind != "f" for each in dtypes):
            self.jumps += [node] * any(each.dtype.kind == "f" for each in operands)
        return made[0] if results == 1 else made

    def add(self, node, operands, evaluate):
        made = evaluate(operands)
        require(all(map(_is_of_use, made)))
        self._recipes[node.output[0]] = operands, made, evaluate
        self.nodes.append(node)
        self.computed += made
        self.in_scope += made
        return made

    def evaluated(self, nodes, result, given):
        """What `result` is if `nodes` are run again, with the values of `given` for its keys."""
        known = dict(given)
        for node in nodes:
            operands, made, evaluate = self._recipes[node.output[0]]
            known.update(zip(made, evaluate([known.get(v, v) for v in operands]), strict=True))
        self.in_bodies += known.values()
        return known[result]

    @contextlib.contextmanager
    def tentatively(self):
        mark = self.mark()
        try:
            yield
        except UnfitError:
            self.go_back(mark)

    def mark(self):
        lists = self.nodes, self.inputs, self.weights, self.computed, self.in_scope, self.jumps
        return [(each, len(each)) for each in lists]

    def go_back(self, mark):
        for each, length in mark:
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


def _inferred_types(schema, node, operands, opset):
    """Shapes and types by ONNX's inference, which also checks the node. A shape may be None."""
    types = {each.name: each.type for each in operands}
    known = {v.name: onnx.numpy_helper.from_array(v.stored) for v in operands if v.name[0] == "c"}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node, types, known, opset_imports=[onnx.helper.make_opsetid("", opset)]
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnfitError from error
    declared = [inferred.get(name) or operands[0].type for name in node.output]
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(t.tensor_type.elem_type) for t in declared]
    return [_known_shape(inferred.get(name)) for name in node.output], dtypes


def _known_shape(declared):
    if declared is None or not declared.tensor_type.HasField("shape"):
        return None
    extents = declared.tensor_type.shape.dim
    is_known = all(each.HasField("dim_value") for each in extents)
    return tuple(each.dim_value for each in extents) if is_known else None


def _is_of_use(value):
    if value.array.size > _MOST_ELEMENTS or value.rank > 6:
        return False
    if value.dtype.kind != "f":
        return value.largest < 2**24
    return value.can_be_judged
