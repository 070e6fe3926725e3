"""The simulator catches the faults that it is there for."""

import re

import pytest

import stepwell
from simulator import SimulationError
from simulator.installing import simulated_gpu
from support.models import constant, graph
from support.reference import check

PRODUCT = graph("float[256,640] x, float[640,128] w_", "y = MatMul (x, w_)")
LONG_SUM = graph("float[2,9000] x", f"{constant('last', [1])}  y = ReduceSum (x, last)")


def without(op, number):
    def edit(text):
        found = list(re.finditer(rf"^ *{op}.*\n", text, re.MULTILINE))
        return text[: found[number].start()] + text[found[number].end() :] if found else text

    return edit


def run(case, edit, architecture, precision="fp16"):
    with simulated_gpu(architecture, multiprocessors=1, edit=edit):
        check(case, [3], target="cuda", precision=precision)


@pytest.mark.parametrize(
    ("case", "architecture", "precision", "barriers"),
    [
        (PRODUCT, 80, "fp32", 3),
        (PRODUCT, 80, "fp16", 3),
        (PRODUCT, 90, "fp16", 4),
        (LONG_SUM, 80, "fp32", 1),
    ],
    ids=["fma", "mma", "wgmma", "group"],
)
def test_every_barrier_is_missed_when_it_is_removed(case, architecture, precision, barriers):
    run(case, str, architecture, precision)
    with simulated_gpu(architecture, multiprocessors=1):
        assert (
            stepwell.emit(case.model, "scheduled", "cuda", precision=precision).count("gpu.barrier")
            == barriers
        )
    for number in range(barriers):
        with pytest.raises(SimulationError, match=r"race|deadlock"):
            run(case, without("gpu.barrier", number), architecture, precision)


@pytest.mark.parametrize(
    ("architecture", "edit", "fault"),
    [
        (
            80,
            lambda t: re.sub(r"wait\.group (\d)", lambda m: f"wait.group {int(m[1]) + 1}", t),
            "in flight",
        ),
        (90, without("nvvm.mbarrier.try_wait", 0), "race"),
        (90, without("nvvm.mbarrier.arrive.expect_tx", 0), "deadlock"),
        (90, without("nvvm.wgmma.wait.group.sync.aligned 1", 0), "may still read it"),
        (90, without("nvvm.wgmma.wait.group.sync.aligned 0", 0), "totals are read before"),
        (90, without("nvvm.griddepcontrol +wait", 0), "before griddepcontrol.wait"),
        (80, lambda t: t.replace("memref<81920xf16>", "memref<81919xf16>"), "out of bounds"),
        (80, lambda t: t.replace("alignment = 16", "alignment = 64"), "misaligned"),
    ],
    ids=[
        "late-wait",
        "no-wait",
        "no-arrival",
        "early-refill",
        "early-totals",
        "overlap",
        "bounds",
        "alignment",
    ],
)
def test_a_planted_fault_is_named(architecture, edit, fault):
    with pytest.raises(SimulationError, match=fault):
        run(PRODUCT, edit, architecture)


def test_shared_memory_that_was_never_written_is_nan():
    with pytest.raises(AssertionError, match="nan"):
        run(LONG_SUM, without("memref.store .*, 3>", 0), 80)
