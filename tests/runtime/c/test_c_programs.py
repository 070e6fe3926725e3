"""Bundles for this machine, linked into C programs."""

import ctypes
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import stepwell
from stepwell.runtime.llvm.libllvm import llvm_file
from support.bundles import (
    STRICT,
    assert_same_bits,
    build_example,
    execute,
    network,
    require_tools,
    run_example,
    save,
)
from support.models import graph
from support.reference import assert_agree, expected_outputs


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c") / "first"
    save(network(), folder, name="first")
    return folder


@pytest.fixture(scope="module")
def example(first):
    return build_example(first)


def test_the_example_gives_the_bits_that_python_does(first, example):
    case = network()
    expected = stepwell.load(first).run(case.feeds)
    assert_agree(expected, expected_outputs(case))
    for threads in 1, 2, 5:
        run = partial(execute, example, "-t", threads)
        assert_same_bits(run_example(first, case.feeds, run), expected)


def test_the_example_works_as_its_first_lines_say(first, example):
    command = re.search(r"cc .*", (first / "main.c").read_text())[0]
    execute(*command.split(), cwd=first)
    printed = execute("../run_first", "-r", 3, cwd=first)
    assert re.fullmatch(
        r"median .*\noutput 0: float32\[1, 16, 12, 12\] 0.5 .*\noutput 1.*\n", printed
    )


def test_the_example_refuses_bad_files(first, example, tmp_path):
    weights, bad = (first / "first.weights").read_bytes(), tmp_path / "bad"
    for content, message in (weights[:-1], "wrong size"), (b"7" + weights[1:], "altered"):
        bad.write_bytes(content)
        assert message in execute(example, "-w", bad, status=2)
    assert "wrong size" in execute(example, "-i", bad, cwd=first, status=2)


def test_the_example_is_clean_under_valgrind(first, example):
    require_tools("valgrind")
    if (
        "avx512f" in (first / "manifest.json").read_text()
        or "vnni" in (first / "manifest.json").read_text()
    ):
        save(network(), first := first.with_name("older"), "cpu:x86-64-v3")  # as valgrind's CPU is
        example = build_example(first)
    flags = "-q", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"
    run_example(first, network().feeds, partial(execute, "valgrind", *flags, example))


def test_two_bundles_keep_their_promises_in_one_program(first):
    require_tools("cc")
    save(network(seed=1), first.with_name("second"), name="second")
    source, wraps = (
        Path(__file__).with_name("two_bundles.c"),
        "--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc",
    )
    libraries = (
        "-Wl,--whole-archive",
        "first/libfirst.a",
        "second/libsecond.a",
        "-Wl,--no-whole-archive",
    )
    build = "cc", "-std=c99", *STRICT, "-I.", source, *libraries, f"-Wl,{wraps}", "-lm", "-pthread"
    execute(*build, "-o", "both", cwd=first.parent)
    assert execute("./both", cwd=first.parent) == "all held\n"


def test_every_symbol_has_the_name_and_only_the_interface_is_exported(first):
    require_tools("cc")
    nm = partial(execute, llvm_file("bin/llvm-nm"), "--export-symbols")
    assert all(re.match(r"first[._]", symbol) for symbol in nm(first / "libfirst.a").split())
    declared = set(re.findall(r"\b(first_\w+)(?=\(|;)", (first / "first.h").read_text()))
    assert set(nm("--dynamic", first / "libfirst.so").split()) == declared - {"first_pool"}
    assert ctypes.CDLL(str(first / "libfirst.so")).first_check_cpu() == 0


def test_names_cannot_break_out_of_the_header(tmp_path):
    require_tools("cc", "c++")
    names = ['*/\n#error "out"\n/*', "a.b", "a/b", "a_b_2", "??/", 'é"\\00%s$x', "COUNT"]
    inputs = ", ".join(f"float[0,2] x{n}" if n else "float x0" for n in range(len(names)))
    case = graph(inputs, "y = Neg (x0)")
    for value, name in zip(case.model.graph.input, names, strict=True):
        value.name = name
    case.model.graph.node[0].input[0] = names[0]
    save(case, tmp_path / "odd")
    listing = "for (size_t n = 0; n < MODEL_INPUT_COUNT; n++) puts(model_info.inputs[n].name);"
    shape = "const int64_t shape[] = MODEL_INPUT_0_SHAPE; char s[MODEL_SCRATCH_SIZE(2)] = {0};"
    source = f'#include <stdio.h>\n#include "odd/model.h"\nint main(void) {{ {shape} {listing} '
    (tmp_path / "list.c").write_text(f"{source} return (int)shape[0] - 1 + s[0]; }}\n")
    for compiler, language in ("cc", ["-std=c99"]), ("c++", ["-std=c++11", "-x", "c++"]):
        execute(
            compiler, *STRICT, *language, "list.c", "-x", "none", "odd/libmodel.a", cwd=tmp_path
        )
        assert execute("./a.out", cwd=tmp_path) == "".join(f"{name}\n" for name in names)
    feeds = {name: np.zeros((0, 2), "f4") for name in names} | {names[0]: np.array(3, "f4")}
    run = partial(execute, build_example(tmp_path / "odd"))
    assert run_example(tmp_path / "odd", feeds, run) == {"y": -3}


def test_no_c_compiler_is_needed(first, tmp_path, monkeypatch):
    shutil.copytree(first, tmp_path / "bundle")
    monkeypatch.setenv("PATH", "")
    save(network(), tmp_path / "bundle", name="first")
    names = {path.name for path in (tmp_path / "bundle").iterdir()}
    assert names == {path.name for path in first.iterdir()} - {"libfirst.so"}
    assert (tmp_path / "bundle/libfirst.a").read_bytes() == (first / "libfirst.a").read_bytes()
