"""Each call draws new random numbers, and a seed repeats the sequence, however a model is run."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest

import stepwell
import stepwell.backend
from simulator.installing import simulated_gpu
from stepwell.runtime.memory import address_of, allocate
from support.bundles import build_example, execute, require_tools, run_example
from support.forking import in_child
from support.models import graph

NOISE = graph("float[64] x", "n = RandomNormalLike (x)  y = Add (x, n)")
SEEDED_NODE = graph("float[64] x", "y = RandomNormalLike <seed = 3.0> (x)")
# Nothing in it depends on the input, so it would all be folded or prepared if it could be.
EVERY_KIND = graph(
    "bool flag, float[64] w_, float[1,64] w_logits, float[3,64] w_rows",
    """uniform = RandomUniform <shape = [64]> ()
       like = RandomNormalLike (w_)  scaled = Mul (like, w_)
       classes = Multinomial <sample_size = 64> (w_logits)
       chance = Sigmoid (w_)  coins = Bernoulli (chance)
       half = Constant <value_float = 0.5> ()  on = Constant <value = bool {1}> ()
       dropped = Dropout (w_, half, on)
       branch = If (flag) <
           then_branch = yes () => (float[64] a) { a = RandomUniformLike (w_) },
           else_branch = no () => (float[64] b) { b = RandomNormalLike (w_) }>
       rows = Scan (w_rows) <num_scan_inputs = 1,
           body = step (float[64] row) => (float[64] r) { r = RandomUniformLike (w_) }>""",
    "uniform, scaled, classes, coins, dropped, branch, rows",
)


def sequence(model, calls=3, feeds=NOISE.feeds):
    return [model.run(feeds)["y"].tobytes() for _ in range(calls)]


def are_distinct(*sequences):
    drawn = [each for listed in sequences for each in listed]
    return len(set(drawn)) == len(drawn)


def drawn_in_a_child(draw):
    reader, writer = os.pipe()
    assert in_child(lambda: os.write(writer, draw())) == 0
    os.close(writer)
    with open(reader, "rb") as pipe:
        return pipe.read()


@pytest.mark.parametrize(("target", "level"), [("cpu", 0), ("cpu", 3), ("cuda", 3)])
def test_every_operator_draws_anew_in_each_call(target, level):
    with simulated_gpu(80) as driver:
        model = stepwell.compile(EVERY_KIND.model, target, level)
        first, second = model.run(EVERY_KIND.feeds), model.run(EVERY_KIND.feeds)
        assert [spec.name for spec in model.inputs] == ["flag"]
        del model  # while its driver is there
    assert not any(np.array_equal(first[name], second[name]) for name in first)
    assert are_distinct([row.tobytes() for each in (first, second) for row in each["rows"]])
    assert len(driver.named("cuGraphInstantiate")) == (target == "cuda")


def test_a_seed_repeats_the_sequence_and_none_does_not():
    seeded, again, other, free, also_free = (
        sequence(stepwell.compile(NOISE.model, seed=seed)) for seed in (7, 7, 8, None, None)
    )
    assert seeded == again
    assert are_distinct(seeded, other, free, also_free)
    session = stepwell.InferenceSession(NOISE.model, seed=7)
    assert [session.run(None, NOISE.feeds)[0].tobytes() for _ in seeded] == seeded
    backend = stepwell.backend.prepare(NOISE.model, seed=7)
    assert [backend.run(NOISE.feeds).y.tobytes() for _ in seeded] == seeded


def test_a_nodes_own_seed_decides_its_sequence():
    free, seeded = (sequence(stepwell.compile(SEEDED_NODE.model, seed=s)) for s in (None, 1))
    assert free == seeded and are_distinct(free)


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(stepwell.UsageError, match="seed must be a whole number"):
        stepwell.compile(NOISE.model, seed=seed)


def test_the_key_is_no_input_of_the_users():
    with pytest.raises(stepwell.InputError, match=r"inputs are: 'x' \(float32\[64\]\)\.$"):
        stepwell.compile(NOISE.model).run({})
    unused = graph("float[4] x", "n = RandomNormalLike (x)  y = Relu (x)")
    assert "random" not in stepwell.emit(unused.model, "imported")


def test_threads_share_one_sequence():
    model = stepwell.compile(NOISE.model, seed=1)
    with ThreadPoolExecutor(4) as callers:
        drawn = [each for part in callers.map(sequence, [model] * 20) for each in part]
    model.reseed(1)
    assert sorted(drawn) == sorted(sequence(model, 60))


def test_forked_children_draw_their_own():
    model = stepwell.compile(NOISE.model)
    children = [drawn_in_a_child(lambda: sequence(model)[0]) for _ in range(2)]
    assert are_distinct(children, sequence(model))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_segments_and_shapes_share_one_sequence(target):
    text = "a = RandomNormalLike (x)  i = NonZero (x)  b = RandomNormalLike (x)  y = Add (a, b)"
    cut, whole = (
        graph("float[64] x", text, "y, i"),
        graph("float[64] x", text.replace("NonZero", "Neg")),
    )
    cut.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    with simulated_gpu(80):
        found, expected = (
            sequence(stepwell.compile(c.model, target, seed=2)) for c in (cut, whole)
        )
    assert found == expected and are_distinct(found)


def test_a_call_that_overrides_a_default_is_one_of_the_sequence():
    source = onnx.ModelProto.FromString(NOISE.model.SerializeToString())
    source.graph.initializer.append(onnx.numpy_helper.from_array(NOISE.feeds["x"], "x"))
    model = stepwell.compile(source, seed=2)
    found = sequence(model, 1, {}) + sequence(model, 1) + sequence(model, 1, {})
    assert found == sequence(stepwell.compile(NOISE.model, seed=2))


def test_a_bundle_keeps_its_seed_unless_it_is_given_one(tmp_path):
    model = stepwell.compile(NOISE.model, seed=2**64 - 1)
    expected = sequence(model)
    model.save(tmp_path / "seeded")
    stepwell.compile(NOISE.model).save(tmp_path / "free")
    assert sequence(stepwell.load(tmp_path / "seeded")) == expected
    assert sequence(stepwell.load(tmp_path / "free", seed=model.seed)) == expected
    others = ("free", None), ("free", None), ("seeded", 0)
    assert are_distinct(
        expected, *(sequence(stepwell.load(tmp_path / n, seed=s)) for n, s in others)
    )


class Library:
    """A bundle's shared library, with the `run` of a model."""

    def __init__(self, model, folder):
        require_tools("cc")
        model.save(folder)
        self._library = ctypes.CDLL(str(folder / "libmodel.so"))
        self._weights = allocate(len(content := (folder / "model.weights").read_bytes()), "a test")
        self._weights[:] = np.frombuffer(content, np.uint8)

    def run(self, feeds, *key):
        y, scratch = (
            np.empty(64, np.float32),
            allocate(self._library.model_scratch_size(1), "a test"),
        )
        weights, x_at, y_at, scratch_at = (
            ctypes.c_void_p(address_of(each)) for each in (self._weights, feeds["x"], y, scratch)
        )
        run = self._library.model_run_seeded if key else self._library.model_run
        lists = ctypes.byref(x_at), ctypes.byref(y_at)
        assert run(weights, *lists, scratch_at, None, *map(ctypes.c_uint64, key)) == 0
        return {"y": y}


def test_c_draws_anew_with_no_seed(tmp_path):
    library = Library(model := stepwell.compile(NOISE.model), tmp_path / "bundle")
    children = [drawn_in_a_child(lambda: sequence(library)[0]) for _ in range(2)]
    assert are_distinct(children, sequence(library))
    model.reseed(2**63 + 5)
    given = [library.run(NOISE.feeds, model.seed, call)["y"].tobytes() for call in range(3)]
    assert given == sequence(model)


@pytest.mark.parametrize(("case", "seed"), [(NOISE, 2**64 - 1), (SEEDED_NODE, None)])
def test_c_draws_the_sequence_that_python_does(case, seed, tmp_path):
    library = Library(model := stepwell.compile(case.model, seed=seed), tmp_path / "bundle")
    with ThreadPoolExecutor(4) as callers:
        drawn = [each for part in callers.map(sequence, [library] * 20) for each in part]
    assert sorted(drawn) == sorted(expected := sequence(model, 60))
    example = partial(execute, build_example(tmp_path / "bundle"))
    assert run_example(tmp_path / "bundle", NOISE.feeds, example)["y"].tobytes() == expected[0]


def test_the_commands_take_a_seed(command):
    def drawn(line):
        command(f"run {line} --input x.npy --output y.npz")
        return np.load("y.npz")["y"].tobytes()

    onnx.save(NOISE.model, "m.onnx")
    np.save("x.npy", NOISE.feeds["x"])
    command("compile m.onnx -o free")
    command("compile m.onnx -o seeded --seed 4")
    command("compile m.onnx --emit kernels -o m.mlir")
    lines = "m.onnx --seed 4", "free --seed 4", "seeded", "m.mlir --seed 4 --check"
    assert set(map(drawn, lines)) == set(sequence(stepwell.compile(NOISE.model, seed=4), 1))
    assert are_distinct(list(map(drawn, ["m.onnx", "m.onnx", "free", "free"])))
    command("compile m.onnx --refit seeded")
    assert drawn("seeded") == drawn("free --seed 4")
    command("profile seeded --seconds 0.01")


def test_the_reference_is_one_that_draws_the_same_numbers(command):
    silent = graph("float[64] x", "n = RandomNormalLike (x)  z = Sub (n, n)  y = Add (x, z)")
    onnx.save(NOISE.model, "m.onnx")
    onnx.save(silent.model, "silent.onnx")
    assert "check passed against Stepwell at -O0" in command("run m.onnx --check")
    assert "check passed against ONNX Runtime" in command("run silent.onnx --check")
    assert "the outputs agree with Stepwell at -O0" in command("blame m.onnx --seed 3")


def test_quantizing_does_not_take_random_numbers_for_noise():
    text = "p = MatMul (x, w_)  n = RandomNormalLike <scale = 20.0> (p)  y = Add (p, n)"
    case = graph("float[8,64] x, float[64,64] w_", text)
    assert stepwell.quantize(case.model, [case.feeds] * 2).output_snr["y"] > 30
