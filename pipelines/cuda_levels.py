"""Which passes run at each optimisation level for a GPU."""

from stepwell.passes.base import Pass, Upstream
from stepwell.passes.cuda.choose_schedules import ChooseGpuSchedules
from stepwell.passes.cuda.emit_kernels import EmitGpuKernels
from stepwell.passes.cuda.make_gpu_module import MakeGpuModule, PassTensorMapsByValue
from stepwell.passes.cuda.narrow_operands import NarrowOperands
from stepwell.passes.cuda.pack_operands import PackOperands
from stepwell.passes.cuda.split_reductions import SplitReductions
from stepwell.passes.graph.assign_layouts import AssignLayouts
from stepwell.passes.graph.fold_scales import FoldScales
from stepwell.passes.graph.fuse_kernels import FuseKernels
from stepwell.passes.graph.hoist_weights import HoistWeights
from stepwell.passes.graph.plan_memory import PlanMemory
from stepwell.passes.graph.split_phases import SplitPhases
from stepwell.passes.graph.winograd import Winograd
from stepwell.pipelines.levels import require_level
from stepwell.pipelines.pipeline import Pipeline
from stepwell.runtime.cuda.program import BUFFER_ALIGNMENT

TO_NVVM = tuple(
    Upstream(text)
    for text in (
        "convert-nvgpu-to-nvvm",
        "convert-vector-to-llvm",
        "convert-scf-to-cf",
        "gpu.module(convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv=1})",
        "gpu.module(convert-nvvm-to-llvm)",
        "gpu.module(canonicalize)",
        "gpu.module(reconcile-unrealized-casts)",
    )
)
_LINE_BYTES = 128


def cuda_pipeline(level: int) -> Pipeline:
    require_level(level)
    # As for the CPU. Operands are narrowed once they are packed, so that one kernel does both, and
    # before reductions are split, so that partial sums stay float32.
    optimize: list[tuple[int, Pass]] = [
        (1, FoldScales()),
        (1, SplitPhases()),
        (2, AssignLayouts()),
        (3, Winograd()),
        (2, PackOperands()),
        (2, NarrowOperands()),
        (2, SplitReductions()),
        (1, Upstream("cse")),
        (1, HoistWeights()),
    ]
    choosing = (ChooseGpuSchedules(),) if level >= 2 else ()
    return Pipeline(
        optimize=tuple(each for least, each in optimize if level >= least),
        outline=(FuseKernels(whole_winograd=False) if level else FuseKernels(most_ops=1),),
        plan=(PlanMemory(_LINE_BYTES, BUFFER_ALIGNMENT, fold_halos=level >= 1),),
        schedule=(*choosing, EmitGpuKernels(fast_math=level >= 4)),
        lower=(MakeGpuModule(), *TO_NVVM, PassTensorMapsByValue()),
    )
