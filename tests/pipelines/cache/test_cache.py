import subprocess
import sys

import onnx
import pytest

from stepwell.passes.memory.plan_memory import PlanMemory
from stepwell.pipelines.backends.cpu import objects
from support.models import graph
from support.reference import check


def product(seed=0, then="Relu"):
    return graph("float[5,8] x, float[8,16] w_", f"p = MatMul (x, w_)  y = {then} (p)", seed=seed)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    return tmp_path / "objects"


@pytest.fixture
def compile_and_count(folder, monkeypatch):
    """Checks a case, and gives the number of objects that LLVM had to make for it."""
    made, generate = [], objects.generate
    monkeypatch.setattr(objects, "generate", lambda *a: made.append(a) or generate(*a))

    def count(case, level=3):
        made.clear()
        check(case, [level])
        return len(made)

    return count


def test_new_weights_need_no_new_code(compile_and_count):
    assert compile_and_count(product(seed=0)) > 0
    assert compile_and_count(product(seed=1)) == 0


def test_only_a_changed_kernel_and_its_caller_are_compiled_again(compile_and_count):
    compile_and_count(product())
    assert compile_and_count(product(then="Tanh")) == 2


def test_fast_math_does_not_share_kernels_with_the_other_levels(compile_and_count):
    compile_and_count(product(then="Exp"), level=4)
    assert compile_and_count(product(then="Exp"), level=3) > 0


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:200] + b"oops" + b[204:]]
)
def test_a_damaged_entry_is_made_again(compile_and_count, folder, damage):
    total = compile_and_count(product())
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [compile_and_count(product()) for _ in range(2)] == [total, 0]


def test_a_cache_that_cannot_be_written_only_costs_time(compile_and_count, folder):
    folder.write_text("a file where the folder should be")
    assert compile_and_count(product()) == compile_and_count(product()) > 0


def test_two_processes_fill_one_cache_with_no_compiler_on_the_path(
    compile_and_count, folder, tmp_path, monkeypatch
):
    onnx.save(product().model, tmp_path / "m.onnx")
    monkeypatch.setenv("PATH", "")
    command = [sys.executable, "-m", "stepwell", "run", tmp_path / "m.onnx", "--check"]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert not list(folder.glob("*.partial"))
    assert compile_and_count(product()) == 0


def test_a_graph_is_planned_once_for_each_pipeline(folder, monkeypatch):
    planned, apply = [], PlanMemory.apply
    monkeypatch.setattr(PlanMemory, "apply", lambda *a: planned.append(a) or apply(*a))
    for seed, level in (0, 3), (1, 3), (1, 2):
        check(product(seed), [level])
    assert len(planned) == 2
