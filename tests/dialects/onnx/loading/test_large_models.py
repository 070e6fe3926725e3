"""Weights that stay in a large model's file until they are prepared."""

import functools
import json
import os
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import stepwell
from stepwell.dialects.onnx.loading import models
from stepwell.dialects.onnx.loading.external import embed_external_data
from stepwell.dialects.onnx.loading.models import load_model
from stepwell.dialects.onnx.loading.types import to_array, to_stored
from stepwell.pipelines import entry
from stepwell.pipelines.cache import filling
from stepwell.runtime.deferred import Deferred, elements
from stepwell.runtime.files import held
from support.models import graph
from support.serving import needs_proc, run_script

LAYERS, WIDTH = 16, 256
X = {"x": np.random.default_rng(0).standard_normal((1, WIDTH), np.float32)}


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    for module in held, models:
        monkeypatch.setattr(module, "LEAST_HELD", 0)


@functools.cache
def layers(seed=0):
    """Half of its weights fit bfloat16, and the input `b` has a default."""
    inputs = ", ".join(f"float[{WIDTH},{WIDTH}] w_{n}" for n in range(LAYERS))
    nodes = " ".join(f"h{n + 1} = MatMul (h{n}, w_{n})" for n in range(LAYERS))
    inputs = f"float[1,{WIDTH}] x, {inputs}, float[1] b = {{0}}"
    model = graph(inputs, f"h0 = Add (x, b) {nodes}", f"h{LAYERS}", seed=seed).model
    for tensor in model.graph.initializer[1::2]:
        rounded = to_array(tensor, "it").astype(ml_dtypes.bfloat16).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    return model.SerializeToString()


def saved(path, seed=0, external=False):
    path.with_name("data").unlink(missing_ok=True)
    model = onnx.ModelProto.FromString(layers(seed))
    onnx.save(model, path, save_as_external_data=external, location="data")
    return path


def test_parsing_around_weights_loses_nothing():
    model = onnx.ModelProto.FromString(layers())
    model.doc_string = model.graph.doc_string = model.graph.initializer[1].doc_string = "text"
    unknown = b"\xfd\x01abcd\xf9\x01abcdefgh"
    more = onnx.ModelProto(graph=onnx.GraphProto(initializer=model.graph.initializer[:2]))
    content = model.SerializeToString() + unknown + more.SerializeToString()
    found = load_model(source := held.held(content))
    assert found.ByteSize() < 8192 < source.size
    embed_external_data(found)
    for tensor in found.graph.initializer:
        tensor.ClearField("data_location")
    assert found == onnx.ModelProto.FromString(content)


def test_damage_is_an_error_with_the_usual_words():
    content = layers()
    for damaged in content[:1], content[:99], content[:-99999], content + b"\x3a\xff", bytes(99):
        with pytest.raises(stepwell.ModelError, match="truncated"):
            stepwell.compile(damaged)
    (short := onnx.ModelProto.FromString(content)).graph.initializer[1].raw_data = bytes(1 << 15)
    with pytest.raises(stepwell.ModelError, match="do not fit its shape"):
        stepwell.compile(short)


@pytest.mark.parametrize("element", ["int2", "uint4", "float8e5m2", "bool", "bfloat16", "double"])
def test_any_part_of_a_deferred_weight_can_be_read(element, tmp_path):
    case = graph(f"{element}[301,443] w_", "y = Identity (w_)", opset=25)
    onnx.save(case.model, tmp_path / "m.onnx")
    model = load_model(source := held.held(tmp_path / "m.onnx"))
    weight, wanted = to_stored(model.graph.initializer[0], "it"), case.weights["w_"].ravel()
    assert isinstance(weight, Deferred) and source.size > wanted.size // 4
    for start, stop in (0, wanted.size), (3, 4), (77_777, 133_331), (wanted.size - 2, wanted.size):
        assert elements(weight, start, stop).tobytes() == wanted[start:stop].tobytes()


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_prepared_one_at_a_time(external, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(held, "LEAST_HELD", 1 << 30)
        whole = stepwell.compile(layers())
    path = saved(tmp_path / "m.onnx", external=external)
    tracemalloc.start()
    model = stepwell.compile(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model._weights.blob.tobytes() == whole._weights.blob.tobytes()
    assert peak < len(layers()) / 2


@pytest.mark.parametrize("hits", [0, 1])
@pytest.mark.parametrize("change", ["delete", "replace", "rewrite", "truncate", "data"])
def test_a_later_program_has_the_first_weights_or_says_why_not(change, hits, tmp_path, monkeypatch):
    if not hits:
        monkeypatch.setattr(entry, "is_cacheable", lambda _: False)
    path = saved(tmp_path / "m.onnx", external=change == "data")
    *_, model = (stepwell.compile(path, opt_level=0) for _ in range(1 + hits))
    wanted, feeds = model.run(X), X | {"b": np.zeros(1, np.float32)}
    {
        "delete": path.unlink,
        "replace": lambda: saved(tmp_path / "new.onnx", 1).replace(path),
        "rewrite": lambda: saved(path, 1),
        "truncate": lambda: os.truncate(path, 99),
        "data": lambda: saved(path, 1, external=True),
    }[change]()
    np.testing.assert_equal(model.run(X), wanted)
    if change in ("delete", "replace"):
        np.testing.assert_equal(model.run(feeds), wanted)
    else:
        with pytest.raises(stepwell.ModelError, match=r"changed since.*Compile it again"):
            model.run(feeds)


@needs_proc
def test_a_child_process_compiles(tmp_path):
    script = """if True:
        import json, sys, numpy, stepwell
        from stepwell.pipelines.cache import filling
        filling._LEAST_BYTES = 0
        session = stepwell.InferenceSession(sys.argv[1])
        (found,) = session.run(None, {"x": numpy.ones(2, "f4")})
        print(json.dumps([found.tolist(), list(sys.modules)]))
    """
    (model := graph("float[2] x", "y = Neg (x)").model).doc_string = str(tmp_path)
    onnx.save(model, path := tmp_path / "m.onnx")
    found, modules = json.loads(run_script(script, path))
    assert found == [-1, -1] and {"mlir", "onnx"}.isdisjoint(modules)


def test_a_child_that_dies_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setattr(entry, "repays_a_child", lambda *_: True)
    monkeypatch.setattr(filling, "_SCRIPT", "import os; os.kill(os.getpid(), 9)")
    (model := graph("float[2] x", "y = Neg (x)").model).doc_string = str(tmp_path)
    onnx.save(model, path := tmp_path / "m.onnx")
    assert stepwell.compile(path).run({"x": np.ones(2, "f4")})["y"].tolist() == [-1, -1]
    with pytest.raises(stepwell.UsageError, match="'other'"):
        stepwell.compile(path, shapes={"other": [1]})
