"""Damaged models. One that still compiles is compared with a reference."""

import copy
import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import stepwell
from fuzzing.damage import mutations, protos
from fuzzing.damage.judging import judge
from stepwell.dialects.onnx.loading.models import load_model
from stepwell.tools.common.files import write_arrays
from stepwell.tools.main import main
from support import node_cases
from support.models import CASE_PATHS, Case, graph, load_case, parse

_MOST_BYTES = 8000  # of an original, and of its feeds
_MOST_ELEMENTS = 100_000  # of a tensor that is fed or compared
_MOST_TRIPS = 100
_LAYERS = graph(
    "float[1,2,3,3] x, float[2,2,2,2] w_f, float[2] w_b, float[2] w_pos_v, float[3,8] w_g",
    """c = Conv <strides = [1,1]> (x, w_f, w_b)  n = BatchNormalization (c, w_b, w_b, w_b, w_pos_v)
       r = Relu (n)  f = Flatten (r)  y = Gemm <transB = 1> (f, w_g)""",
)


class Models:
    """The stored cases and, to reach every converter, some of ONNX's cases of each operator."""

    def __init__(self):
        nested = parse(Path(__file__).with_name("nested.onnxtxt").read_text())
        own = [*map(load_case, CASE_PATHS), *[nested] * 8]
        borrowed = map(_as_case, filter(_is_plain, node_cases.spread_over_operators(3)))
        self._cases = [case for case in [*own, *borrowed] if _is_small(case)]
        self._nested = nested

    def bytes(self, random, folder):
        case = random.choice(self._cases)
        content = mutations.binary(random, case.model.SerializeToString())
        return _use(folder / "model.onnx", content, case.feeds)

    def fields(self, random, folder, target="cpu"):
        case = random.choice(self._cases)
        return _use(folder / "model.onnx", _damaged(random, case.model), case.feeds, target)

    def for_cuda(self, random, folder):
        return self.fields(random, folder, "cuda")

    def by_command(self, random, folder):
        """The command reads a model's inputs before the compiler has checked it."""
        case, path = random.choice(self._cases), folder / "model.onnx"
        path.write_bytes(_damaged(random, case.model))
        if _may_run_for_ever(load_model(path)):
            return "too large to run"
        write_arrays(feeds := folder / "feeds.npz", case.feeds)
        line = ["run", path, "--threads", 1, *(["--input", feeds] if case.feeds else [])]
        assert main(list(map(str, line))) in (0, 2)
        return _use(path, path.read_bytes(), case.feeds)

    def to_quantize(self, random, folder):
        (path := folder / "model.onnx").write_bytes(_damaged(random, _LAYERS.model))
        quantized = stepwell.quantize(path, [_LAYERS.feeds], threads=1)
        return _use(folder / "int8.onnx", quantized.model.SerializeToString(), _LAYERS.feeds)

    def text(self, random, folder):
        case = random.choice(self._cases)
        content = mutations.text(random, onnx.printer.to_text(case.model).encode())
        return _use(folder / "model.onnxtxt", content, case.feeds)

    def external_data(self, random, folder):
        model = copy.deepcopy(self._nested.model)
        bias = model.graph.initializer[-1]
        bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias), bias.name))
        onnx.external_data_helper.set_external_data(bias, "data", 0, len(bias.raw_data))
        onnx.external_data_helper.write_external_data_tensors(model, str(folder))
        if random.random() < 0.3:
            mutations.file(random, folder / "data")
        else:
            entry = random.choice(bias.external_data)
            word = random.choice([random.choice(mutations.WORDS), mutations.integer(random, 12)])
            setattr(entry, random.choice(["key", "value", "value"]), str(word))
        return _use(folder / "model.onnx", model.SerializeToString(), self._nested.feeds)


def _is_plain(case):
    """It takes and gives tensors, has one answer, and passes undamaged."""
    graph = case.model.graph
    return (
        all(each.type.HasField("tensor_type") for each in [*graph.input, *graph.output])
        and not graph.node[0].op_type.startswith(protos.RANDOM_OPERATORS)
        and case.name not in node_cases.expected_failures()
    )


def _as_case(borrowed):
    """Its inputs after the first become initializers, where damage can reach their values."""
    model, feeds = copy.deepcopy(borrowed.model), {}
    for value, given in zip(list(model.graph.input), borrowed.data_sets[0][0], strict=True):
        is_proto = isinstance(given, onnx.TensorProto)
        array = numpy_helper.to_array(given) if is_proto else np.asarray(given)
        if feeds:
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
        else:
            feeds[value.name] = array
    return Case(model, feeds, {})


def _is_small(case):
    return max([case.model.ByteSize(), *(a.nbytes for a in case.feeds.values())]) < _MOST_BYTES


def _damaged(random, model):
    """A second change is often what lets the first get past the checks."""
    model = copy.deepcopy(model)
    protos.damage(random, model)
    if random.random() < 0.3:
        protos.damage(random, model)
    return model.SerializeToString()


def _use(path, content, usual_feeds, target="cpu"):
    path.write_bytes(content)
    compiled, model = stepwell.compile(path, target, threads=1), load_model(path)
    if _may_run_for_ever(model) or any(map(_is_large, [*compiled.inputs, *compiled.outputs])):
        return "too large to run"
    feeds = {spec.name: _feed(spec, usual_feeds.get(spec.name, 1)) for spec in compiled.inputs}
    outputs = compiled.run(feeds)
    if any(map(_is_large, outputs.values())):
        return "too large to run"
    return judge(model, feeds, outputs)


def _extents(spec):
    return [extent if isinstance(extent, int) else 2 for extent in spec.shape or ()]


def _is_large(spec):
    return math.prod(max(extent, 1) for extent in _extents(spec)) > _MOST_ELEMENTS


def _feed(spec, usual):
    """Of the type and shape that the model now asks for."""
    return np.resize(usual, _extents(spec)).astype(spec.dtype)


def _may_run_for_ever(model):
    """A valid loop may. No compiler can refuse that."""
    counts = (each for each in model.graph.initializer if each.data_type == each.INT64)
    loops = [each for each in protos.messages(model) if getattr(each, "op_type", "") == "Loop"]
    limits = {name for each in loops for name in each.input[:1]}
    short = {
        each.name
        for each in counts
        if each.name in limits and (numpy_helper.to_array(each) < _MOST_TRIPS).all()
    }
    return limits != short
