"""A model for bundles, and the C programs that run them."""

import json
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import stepwell
from stepwell.runtime.bundles.bundle import manifest_from, read_bundle
from support.models import graph

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
EMBEDDER_INPUTS = "input_ids", "attention_mask", "token_type_ids"


def network(seed=0, last="Relu"):
    """It has Winograd, threads, a folded scalar, a derived table, libm, and an index to check."""
    case = graph(
        "float[1,16,24,24] x, int64[2] i, float[16,16,3,3] w_filters, float w_folded, "
        "float[5,3] w_rows",
        f"""c = Conv <pads = [1,1,1,1]> (x, w_filters)  s = Add (c, w_folded)  r = {last} (s)
            y = AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]> (r)
            [pick] g = Gather (w_rows, i)  z = Sin (g)""",
        outputs="y, z",
        seed=seed,
    )
    case.feeds["i"] = np.array([4, -2])
    return with_weight(case, "w_folded", np.float32(0.5))


def embedder(seed=0):
    """It has MiniLM's inputs, a table to look up, a packed product and threads."""
    inputs = (f"int64[batch_size,sequence_length] {name}" for name in EMBEDDER_INPUTS)
    return graph(
        f"{', '.join(inputs)}, float[50,64] w_table, float[64,96] w_matrix",
        """m = Mul (input_ids, attention_mask)  i = Add (m, token_type_ids)
           [pick] g = Gather (w_table, i)  p = MatMul (g, w_matrix)  y = Softmax (p)""",
        seed=seed,
    )


def sentences(*shape):
    tokens = np.random.default_rng(0).integers(0, 50, shape)
    return dict(zip(EMBEDDER_INPUTS, (tokens, tokens * 0 + 1, tokens * 0), strict=True))


def voice(outputs="sound, durations"):
    """It has piper's inputs. The length of its first output is computed, and partly drawn."""
    return graph(
        "int64[batch_size,phonemes] input, int64[batch_size] input_lengths, float[3] scales",
        """f = Cast <to = 1> (input)  noise = RandomUniformLike (f)
           zero = Constant <value_int = 0> ()  one = Constant <value_int = 1> ()
           loudness = Gather (scales, zero)  n = Mul (noise, loudness)  durations = Add (f, n)
           total = ReduceSum <keepdims = 0> (durations)  count = Cast <to = 7> (total)
           times = Range (zero, count, one)  t = Cast <to = 1> (times)  sound = Sqrt (t)""",
        outputs,
    )


def with_weight(case, name, array):
    case.weights[name] = array = np.asarray(array)
    (tensor,) = (each for each in case.model.graph.initializer if each.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
    return case


def save(case, folder, target="cpu", **options):
    model = stepwell.compile(case.model, target, threads=2)
    model.save(folder, **options)
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def require_tools(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def execute(*command, cwd=None, status=0):
    """What it printed, errors and all."""
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def build_example(folder, compiler="cc", *flags):
    """Beside the bundle."""
    require_tools(compiler)
    program, sources = folder.with_suffix(".exe"), [folder / "main.c", *folder.glob("*.a")]
    execute(compiler, "-std=c99", *STRICT, *flags, *sources, "-lm", "-pthread", "-o", program)
    return program


def run_example(folder, feeds, run):
    """`run` takes the example's arguments. Gives the outputs that it wrote."""
    bundle = read_bundle(folder)
    manifest, arguments = manifest_from(bundle.fields), ["-w", *folder.glob("*.weights")]
    for number, spec in enumerate(manifest.fed_inputs):
        feeds[spec.name].tofile(path := folder.with_suffix(f".in{number}"))
        arguments += ["-i", path]
    paths = [folder.with_suffix(f".out{number}") for number in range(len(manifest.outputs))]
    printed = run(*arguments, *(each for path in paths for each in ("-o", path)))
    shapes = [spec.shape for spec in manifest.outputs]
    if manifest.sizes:
        shapes = map(json.loads, re.findall(r"^output \d+: \w+(\[.*\])", printed, re.M))
    return {
        spec.name: np.fromfile(path, spec.dtype).reshape(shape)
        for spec, path, shape in zip(manifest.outputs, paths, shapes, strict=True)
    }


def assert_same_bits(outputs, expected):
    assert {n: a.tobytes() for n, a in outputs.items()} == {
        n: a.tobytes() for n, a in expected.items()
    }
