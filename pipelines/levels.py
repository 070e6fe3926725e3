"""Which passes run at each optimisation level."""

from dataclasses import dataclass

from stepwell.passes.base import Pass, Upstream
from stepwell.passes.cpu.add_launchers import AddLaunchers
from stepwell.passes.cpu.lower_entry_points import LowerEntryPoints
from stepwell.passes.cpu.lower_to_loops import LowerToLoops
from stepwell.passes.cpu.make_tasks import MakeTasks
from stepwell.passes.graph.outline_whole import OutlineWhole
from stepwell.passes.graph.plan_memory import PlanMemory
from stepwell.runtime.errors import UsageError

LEVELS = range(5)

TO_LLVM = Upstream(
    "convert-scf-to-cf,convert-vector-to-llvm,convert-math-to-llvm{approximate-log1p=false},"
    "convert-math-to-libm,finalize-memref-to-llvm,"
    "convert-func-to-llvm{use-bare-ptr-memref-call-conv},convert-to-llvm,"
    "reconcile-unrealized-casts"
)


@dataclass(frozen=True)
class Pipeline:
    """The passes that lead to each stage."""

    optimize: tuple[Pass, ...] = ()
    """To `optimized`."""
    outline: tuple[Pass, ...] = (OutlineWhole(),)
    """To `kernels`."""
    plan: tuple[Pass, ...] = (PlanMemory(),)
    """To `scheduled`, on the whole module."""
    schedule: tuple[Pass, ...] = (LowerToLoops(),)
    """To `scheduled`, on each kernel in a module of its own."""
    lower: tuple[Pass, ...] = (MakeTasks(), TO_LLVM, AddLaunchers())
    """To `llvm`, on each kernel."""
    lower_entries: tuple[Pass, ...] = (LowerEntryPoints(),)
    """To `llvm`, on @main and @prepare."""
    threaded: bool = False


def standard_pipeline(level: int) -> Pipeline:
    if not isinstance(level, int) or level not in LEVELS:
        raise UsageError(f"there is no optimisation level {level!r}. Choose 0, 1, 2, 3 or 4.")
    return Pipeline()
