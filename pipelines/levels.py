"""Which passes run at each optimisation level for a CPU."""

from dataclasses import replace

from stepwell.passes.base import Pass, Upstream
from stepwell.passes.cpu.add_launchers import AddLaunchers
from stepwell.passes.cpu.choose_schedules import ChooseSchedules
from stepwell.passes.cpu.emit_kernels import EmitKernels
from stepwell.passes.cpu.lower_entry_points import LowerEntryPoints
from stepwell.passes.cpu.lower_to_loops import LowerToLoops
from stepwell.passes.cpu.make_tasks import MakeTasks
from stepwell.passes.cpu.pack_weights import PackWeights
from stepwell.passes.graph.absorb_transposes import AbsorbTransposes
from stepwell.passes.graph.assign_layouts import AssignLayouts
from stepwell.passes.graph.contract_integers import ContractIntegers
from stepwell.passes.graph.defer_softmax_scale import DeferSoftmaxScale
from stepwell.passes.graph.fold_requantization import FoldRequantization
from stepwell.passes.graph.fold_scales import FoldScales
from stepwell.passes.graph.fuse_kernels import FuseKernels
from stepwell.passes.graph.fuse_rows import FuseRows
from stepwell.passes.graph.hoist_weights import HoistWeights
from stepwell.passes.graph.lift_lines import LiftLines
from stepwell.passes.graph.move_codes import MoveCodes
from stepwell.passes.graph.outline_whole import OutlineWhole
from stepwell.passes.graph.plan_memory import PlanMemory
from stepwell.passes.graph.sink_reshapes import SinkReshapes
from stepwell.passes.graph.split_phases import SplitPhases
from stepwell.passes.graph.unfold_depth import UnfoldDepth
from stepwell.passes.graph.winograd import Winograd
from stepwell.pipelines.pipeline import Pipeline
from stepwell.runtime.errors import UsageError

LEVELS = range(5)

TO_LLVM = tuple(
    Upstream(text)
    for text in (
        "convert-scf-to-cf",
        "convert-vector-to-llvm",
        "convert-math-to-llvm{approximate-log1p=false}",
        "convert-math-to-libm",
        "finalize-memref-to-llvm",
        "convert-func-to-llvm{use-bare-ptr-memref-call-conv}",
        "convert-to-llvm",
        "reconcile-unrealized-casts",
    )
)
PLAIN = Pipeline(
    outline=(OutlineWhole(),),
    plan=(PlanMemory(),),
    schedule=(LowerToLoops(),),
    lower=(MakeTasks(), *TO_LLVM, AddLaunchers()),
    lower_entries=(LowerEntryPoints(),),
)
"""-O0, which is the referee for every other pass."""


def require_level(level: int) -> None:
    if not isinstance(level, int) or level not in LEVELS:
        raise UsageError(f"there is no optimisation level {level!r}. Choose 0, 1, 2, 3 or 4.")


def graph_passes(level: int, *packing: Pass) -> tuple[Pass, ...]:
    """The optimize stage. Targets differ only in how they pack operands, from -O2."""
    # Quantised layers go first, before their scales are taken for those of a float layer.
    # Scales are folded while each chain still has the importer's shape. Phases come before
    # layouts, so that only real pixels are converted; Winograd needs channels last; packing takes
    # the layers that Winograd left; hoisting collects the weight work of them all.
    passes: list[tuple[int, Pass]] = [
        (2, MoveCodes()),
        (2, ContractIntegers()),
        (2, FoldRequantization()),
        (1, FoldScales()),
        (1, SplitPhases()),
        (2, AssignLayouts()),
        (3, UnfoldDepth()),
        (3, LiftLines()),
        (2, AbsorbTransposes()),
        (2, SinkReshapes()),
        (3, DeferSoftmaxScale()),
        (3, Winograd()),
        *((2, each) for each in packing),
        (1, Upstream("cse")),
        (1, HoistWeights()),
    ]
    return tuple(each for least, each in passes if level >= least)


def cpu_pipeline(level: int) -> Pipeline:
    require_level(level)
    if level == 0:
        return PLAIN
    emitters = (ChooseSchedules(), EmitKernels(fast_math=level >= 4)) if level >= 2 else ()
    return replace(
        PLAIN,
        optimize=graph_passes(level, PackWeights()),
        outline=(FuseKernels(), FuseRows()) if level >= 2 else (FuseKernels(),),
        schedule=(*emitters, LowerToLoops()),
    )
