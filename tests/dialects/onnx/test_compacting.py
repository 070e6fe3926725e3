"""float32 weights that are stored as bfloat16 or as one, and the new weights that they take."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest

import stepwell
from stepwell.dialects.builtin import new_context
from stepwell.pipelines.backends.cpu.targets import machine_for
from stepwell.pipelines.driver.compilation import import_for
from stepwell.runtime.compaction import Compaction, Tie
from support.models import graph

FEEDS = {"i": np.array([3, 0, 79], np.int64)}
TIED = {"w_out": Tie("w_table", True)}


def random(shape, seed=0, is_exact=True):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return values.astype(ml_dtypes.bfloat16).astype(np.float32) if is_exact else values


def with_weights(case, weights):
    for tensor in case.model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    return case.model


def language_weights(seed=0, is_exact=True):
    table = random((80, 64), seed, is_exact)
    return {"w_table": table, "w_": random((64, 64), seed + 1, is_exact), "w_out": table.T.copy()}


def language_model(weights):
    inputs = "int64[3] i, float[80,64] w_table, float[64,64] w_, float[64,80] w_out"
    nodes = "e = Gather (w_table, i) h = MatMul (e, w_) y = MatMul (h, w_out)"
    return with_weights(graph(inputs, nodes), weights)


def compaction(model):
    with new_context():
        return import_for(machine_for("cpu", 1), model)[1].compaction


def result(model):
    return model.run(FEEDS)["y"].tobytes()


def plain_result(weights):
    return result(stepwell.compile(language_model(weights), opt_level=0, refittable=True))


def nudged(array):
    """One bit differs, where no glance falls."""
    (changed := array.copy()).view(np.uint32)[5, 7] ^= 1
    return changed


@pytest.mark.parametrize("is_exact", [True, False])
def test_compact_weights_give_the_same_bits(is_exact):
    model = language_model(weights := language_weights(0, is_exact))
    assert compaction(model) == Compaction(frozenset(["w_table", "w_"] * is_exact), TIED)
    assert result(stepwell.compile(model, opt_level=0)) == plain_result(weights)
    found, wanted = result(stepwell.compile(model)), plain_result(weights)
    np.testing.assert_allclose(np.frombuffer(found, "f4"), np.frombuffer(wanted, "f4"), atol=1e-3)


def test_one_bit_keeps_a_weight_as_it_is():
    weights = language_weights()
    weights |= {name: nudged(weights[name]) for name in ("w_", "w_out")}
    assert compaction(language_model(weights)) == Compaction(frozenset(["w_table"]))


@pytest.mark.parametrize(
    "values", [np.zeros((64, 64)), np.tri(64), np.arange(4096).reshape(64, 64) % 200]
)
def test_placeholders_stay_as_they_are(values):
    case = graph(
        "float[2,64] x, float[64,64] w_a, float[64,64] w_b",
        "h = MatMul (x, w_a) y = MatMul (h, w_b)",
    )
    assert not compaction(with_weights(case, dict.fromkeys(case.weights, values.astype("f4"))))


@pytest.mark.parametrize(
    ("inputs", "nodes", "is_narrowed"),
    [
        ("float[2,64] x, float[80,64] w_", "y = Gemm <transB = 1> (x, w_)", True),
        ("float[2,64] x, float[64,80] w_", "n = Neg (w_) y = MatMul (x, n)", True),
        ("float[2,8] x, float[8,80] w_", "y = MatMul (x, w_)", False),
        ("float[64,64] x, float[64,64] w_", "h = Add (x, w_) y = MatMul (h, x)", False),
        ("float[1,32,4,4] x, float[32,32,3,3] w_", "y = Conv (x, w_)", False),
        ("float[1,64,4,4] x, float[64,64,1,1] w_", "y = Conv (x, w_)", False),
    ],
)
def test_only_large_matrices_and_tables_are_narrowed(inputs, nodes, is_narrowed):
    case = graph(inputs, nodes)
    model = with_weights(case, {"w_": random(case.weights["w_"].shape)})
    assert compaction(model).narrowed == ({"w_"} if is_narrowed else set())


def test_the_weights_of_branches_are_compact_and_refitted(command):
    def save(name, seed):
        weights = random((64, 64), seed)
        branches = (
            "then_branch = a () => (t) <float[1] w = {0}> { t = MatMul (x, w) }, else_branch = "
            "b () => (e) { k = Constant <value = float[1] {0}> () e = Gemm <transB = 1> (x, k) }"
        )
        model = graph("bool c, float[64,64] x", f"y = If <{branches}> (c)").model
        first, second = (each.g for each in model.graph.node[0].attribute)
        first.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
        second.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(weights.T))
        onnx.save(model, name)
        return weights

    save("old.onnx", 0)
    weights, found = save("new.onnx", 1), compaction("old.onnx")
    assert len(found.narrowed) == len(found.ties) == 1
    command("compile old.onnx -O0 -o bundle")
    command("compile new.onnx --refit bundle")
    for condition in True, False:
        feeds = {"c": np.array(condition), "x": np.eye(64, dtype=np.float32)}
        np.testing.assert_array_equal(stepwell.load("bundle").run(feeds)["y"], weights)


def unfit_weights():
    weights = language_weights(7)
    yield weights | {"w_": nudged(weights["w_"])}, "'w_' has values that bfloat16 cannot hold"
    yield weights | {"w_out": random((64, 80))}, "'w_out' is not the transpose of 'w_table'"


def test_a_bundle_takes_new_weights_that_are_as_compact(command, tmp_path):
    onnx.save(language_model(language_weights()), "old.onnx")
    onnx.save(language_model(new := language_weights(5)), "new.onnx")
    command("compile old.onnx -O0 --no-weights -o bare")
    assert json.loads((tmp_path / "bare/manifest.json").read_text())["format_version"] == 2
    command("compile new.onnx --refit bare -o full")
    assert result(stepwell.load("bare", new)) == result(stepwell.load("full")) == plain_result(new)
    command("compile old.onnx -O0 --no-weights --refittable -o general")
    for weights, problem in unfit_weights():
        with pytest.raises(stepwell.InputError, match=f"{problem}.*refittable=True"):
            stepwell.load("bare", weights)
        onnx.save(language_model(weights), "unfit.onnx")
        assert problem in command("compile unfit.onnx --refit full", status=2)
        assert result(stepwell.load("general", weights)) == plain_result(weights)
    command("compile new.onnx --refit general")
    assert result(stepwell.load("general")) == result(stepwell.load("full"))


@pytest.mark.parametrize("stage", ["imported", "scheduled", "llvm"])
def test_saved_ir_takes_new_weights_that_are_as_compact(command, stage):
    onnx.save(language_model(old := language_weights()), "old.onnx")
    command(f"compile old.onnx -O0 --emit {stage} -o old.mlir")
    assert result(stepwell.compile("old.mlir", opt_level=0)) == plain_result(old)
    np.savez("new.npz", **(new := language_weights(5)))
    assert result(stepwell.compile("old.mlir", opt_level=0, weights="new.npz")) == plain_result(new)
    for weights, problem in unfit_weights():
        np.savez("new.npz", **weights)
        with pytest.raises(stepwell.InputError, match=problem):
            stepwell.compile("old.mlir", weights="new.npz")


def test_a_default_may_be_fed_any_values():
    model = language_model(weights := language_weights())
    model.graph.input.append(onnx.helper.make_tensor_value_info("w_out", 1, (64, 80)))
    fed = {"w_out": random((64, 80), 9, is_exact=False)}
    found = stepwell.compile(model, opt_level=0).run(FEEDS | fed)["y"]
    assert found.tobytes() == plain_result(weights | fed)
