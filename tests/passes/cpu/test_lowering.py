"""The passes from `scheduled` to `llvm`."""

import re

import stepwell
from stepwell.passes.cpu.lower.lower_entry_points import LowerEntryPoints
from stepwell.passes.cpu.lower.lower_to_loops import LowerToLoops
from support.models import graph
from support.passes import PLAIN, STANDARD, checked_kernels, ir_after
from support.reference import check

LAYER = graph("float[1,32,40,40] x, float[32,32,3,3] w_", "y = Conv (x, w_)")
POINTERS = ", ".join(f"%arg{n}: !llvm.ptr" for n in range(5))


def test_lower_to_loops_sums_in_float64():
    case = graph("float[3,4] x, float[4,5] w_", "y = MatMul (x, w_)")
    ir = ir_after(case, *PLAIN.outline, *PLAIN.plan, LowerToLoops())
    assert re.search(r"arith\.addf .* : f64", ir.text)
    assert not re.search("linalg|tensor|vector\\.", ir.function("graph").text)
    check(case, [0])


def test_make_tasks_adds_a_range_and_moves_allocations_to_the_workspace():
    before = checked_kernels(LAYER, "emit-kernels", threads=2).function("winograd")
    after = checked_kernels(LAYER, "make-tasks", threads=2).function("winograd")
    assert after.count("memref.view") == before.count("memref.alloc") == 4
    assert "memref.alloc" not in after
    assert "scf.for %arg8 = %arg5 to %arg6" in after


def test_add_launchers_calls_the_pool_only_where_there_are_threads():
    texts = [stepwell.emit(LAYER.model, "llvm", threads=threads) for threads in (1, 2)]
    assert ["llvm.call @stepwell_parallel_for" in text for text in texts] == [False, True]
    for threads in 1, 2:
        check(LAYER, [3], threads=threads)


def test_lower_entry_points_gives_both_the_one_calling_convention():
    planning = (*STANDARD.optimize, *STANDARD.outline, *STANDARD.plan)
    ir = ir_after(LAYER, *planning, LowerEntryPoints())
    for name in "main", "prepare":
        assert f"llvm.func @stepwell_{name}({POINTERS}) -> i32" in ir
    assert ir.function("stepwell_main").calls == ir_after(LAYER, *planning).function("main").calls
    check(LAYER, [3])
