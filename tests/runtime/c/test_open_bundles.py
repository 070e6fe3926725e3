"""Bundles with open shapes, from C and from Python."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import stepwell
from stepwell.pipelines.bundles.refitting import refit
from stepwell.runtime.c.field_names import field_names
from support.bundles import (
    STRICT,
    assert_same_bits,
    build_example,
    contents,
    embedder,
    execute,
    require_tools,
    run_example,
    sentences,
    voice,
)
from support.models import graph
from support.reference import assert_agree, expected_outputs
from support.sweeps import runs_here

EXAMPLES = Path(__file__).parents[3] / "examples"
TARGET = "cpu:x86-64-v3" if runs_here("cpu:x86-64-v3") else "cpu"  # as valgrind's CPU is
HEADERS = """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign
    stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string tgmath threads time wchar
    dirent fcntl pthread sched sys/mman sys/stat unistd
""".split()  # noqa: SIM905


def compiled_embedder(seed=0):
    typical = {"sequence_length": 20}
    return stepwell.compile(embedder(seed).model, TARGET, threads=2, typical=typical)


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    compiled_embedder().save(folder := tmp_path_factory.mktemp("open") / "minilm", name="minilm")
    return folder


@pytest.fixture(scope="module")
def piper(minilm):
    model = stepwell.compile(voice().model, TARGET, threads=2, seed=7)
    model.save(folder := minilm.with_name("piper"), name="piper")
    return folder


def build(source, *folders, flags=()):
    require_tools("cc")
    program = folders[0].with_name(source.stem)
    paths = f"-I{folders[0]}", f"-I{folders[0].parent}"
    libraries = (each / f"lib{each.name}.a" for each in folders)
    inputs = source, *libraries, "-lm", "-pthread"
    execute("cc", "-std=c11", *STRICT, *paths, *flags, *inputs, "-o", program)
    return program


def expected_for(feeds, seed=0):
    return expected_outputs(replace(embedder(seed), feeds=feeds))


def test_the_header_keeps_its_promises(minilm, piper):
    source = Path(__file__).with_name("open_bundles.c")
    program = build(source, minilm, piper, flags=["-Wl,--wrap=malloc"])
    assert execute(program, cwd=minilm.parent) == "all held\n"
    require_tools("valgrind")
    flags = "-q", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"
    assert execute("valgrind", *flags, program, cwd=minilm.parent) == "all held\n"


def test_the_generated_example_takes_sizes(minilm):
    example, feeds = build_example(minilm), sentences(3, 41)
    expected = stepwell.load(minilm).run(feeds)
    assert_agree(expected, expected_for(feeds))
    for threads in 1, 5:
        run = partial(execute, example, "-sbatch_size=3", "-ssequence_length=41", "-t", threads)
        assert_same_bits(run_example(minilm, feeds, run), expected)
    assert re.match(
        r"median .*\noutput 0: float32\[1, 20, 96\]", execute(example, "-r2", cwd=minilm)
    )
    for setting in "batch=2", "batch_size", "batch_size=", "batch_size=2x":
        assert "are: batch_size, sequence_length" in execute(example, "-s", setting, status=2)
    assert "too large" in execute(example, f"-sbatch_size={10**30}", status=2)


def test_the_generated_example_finds_computed_sizes_and_draws_as_python_does(piper):
    arrays = np.array([[70, 900, 5]]), np.array([3]), np.float32([500, 0, 0])
    feeds = dict(zip(("input", "input_lengths", "scales"), arrays, strict=True))
    outputs = run_example(piper, feeds, partial(execute, build_example(piper), "-sphonemes=3"))
    assert_same_bits(outputs, stepwell.load(piper).run(feeds))
    assert outputs["sound"].size == int(outputs["durations"].sum()) > 975


def test_the_program_that_embeds_sentences(minilm):
    feeds = [sentences(1, length) for length in (1, 30, 7)]
    words = (" ".join(map(str, each["input_ids"][0])) for each in feeds)
    program = build(EXAMPLES / "embed_sentences.c", minilm)
    lines = execute(program, minilm / "minilm.weights", *words).splitlines()
    for line, each in zip(lines, feeds, strict=True):
        assert_agree({"y": np.float32(line.split())}, {"y": expected_for(each)["y"][0].mean(0)})


def test_the_program_that_speaks(tmp_path):
    stepwell.compile(voice("sound").model).save(piper := tmp_path / "piper", name="piper")
    command = build(EXAMPLES / "speak.c", piper), piper / "piper.weights", "0 1 0", "2 3", "900 1 9"
    sound = np.frombuffer(subprocess.check_output(command), np.float32)
    assert np.array_equal(sound, np.sqrt(np.float32([*range(5), *range(910)])))


def test_a_loaded_model_is_like_the_compiled_one_and_saves_the_same(minilm, tmp_path):
    loaded, compiled = stepwell.load(minilm), compiled_embedder()
    assert (loaded.inputs, loaded.outputs) == (compiled.inputs, compiled.outputs)
    assert loaded.inputs[0].shape == ("batch_size", "sequence_length")
    loaded.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(minilm)
    assert json.loads((minilm / "manifest.json").read_text())["format_version"] == 2


def test_other_weights_are_supplied_or_refitted(minilm, tmp_path):
    retrained, feeds = embedder(seed=1), sentences(2, 5)
    compiled_embedder().save(bare := tmp_path / "bare", weights=False, name="minilm")
    assert_agree(stepwell.load(bare, retrained.weights).run(feeds), expected_for(feeds, seed=1))
    compiled_embedder(seed=1).save(tmp_path / "fresh", name="minilm")
    retrained.model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "renamed"
    for folder in bare, shutil.copytree(minilm, tmp_path / "whole"):
        refit(retrained.model, folder, folder)
        assert contents(folder) == contents(tmp_path / "fresh")


def test_a_call_that_needs_another_program_is_refused(tmp_path):
    case = graph("float[N,2] x, float[N,2] z", "[thin] s = Squeeze (x)  y = Add (s, z)")
    stepwell.compile(case.model, opt_level=0).save(tmp_path / "bundle")
    model = stepwell.load(tmp_path / "bundle")
    with pytest.raises(stepwell.InputError, match=r"'thin'.*needs a program for just this call"):
        model.run({"x": np.ones((1, 2), "f4"), "z": np.ones((1, 2), "f4")})
    with pytest.raises(stepwell.InputError, match=r"N must have one size.*other names"):
        model.run({"x": np.ones((3, 2), "f4"), "z": np.ones((1, 2), "f4")})


def test_a_model_with_no_open_input_has_a_plan_too(tmp_path):
    stepwell.compile(graph("float[5] x", "y = NonZero (x)").model).save(folder := tmp_path / "b")
    run = partial(execute, build_example(folder))
    assert run_example(folder, {"x": np.float32([0, 3, 0, 0, 1])}, run)["y"].tolist() == [[1, 4]]


def test_any_dimension_names_a_field_in_c_and_cpp(tmp_path):
    require_tools("cc", "c++")
    names = ["N", "n", "class", "errno", "int64_t", "*/ 2 é", "unk__7", "EOF", "sizes", ""]
    case = graph(f"float[{','.join('a' * len(names))}] x", "y = Neg (x)")
    for each, name in zip(case.model.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        each.dim_param = name
    typical = {"x": (1,) * len(names)}
    stepwell.compile(case.model, opt_level=0, typical=typical).save(folder := tmp_path / "odd")
    fields = "n_2, n, class_, errno_, int64_t_, n2, unk_7, eof, sizes, x_9"
    assert f"/* float32[{fields}] */" in (folder / "model.h").read_text()
    execute("c++", "-fsyntax-only", *STRICT, "-x", "c++", folder / "main.c")
    printed = execute(build_example(folder), "-sn=2", "-sclass_=3", cwd=folder)
    assert printed.startswith("output 0: float32[1, 2, 3, 1, ")


def test_no_field_is_a_macro_of_the_usual_headers(tmp_path):
    require_tools("cc")
    (source := tmp_path / "all.c").write_text("".join(f"#include <{h}.h>\n" for h in HEADERS))
    listed = re.findall(r"#define (\w+) (.*)", execute("cc", "-D_GNU_SOURCE", "-dM", "-E", source))
    macros = [name for name, value in listed if name != value]
    assert "errno" in macros
    assert [name for name in macros if field_names([name])[name] in macros] == []
