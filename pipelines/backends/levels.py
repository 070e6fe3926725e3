"""The optimisation levels, and the graph passes that every target runs at each."""

from stepwell.passes.base import Pass, Upstream
from stepwell.passes.fusion.sink_reshapes import SinkReshapes
from stepwell.passes.fusion.stream_attention import StreamAttention
from stepwell.passes.graph.absorb_transposes import AbsorbTransposes
from stepwell.passes.graph.assign_layouts import AssignLayouts
from stepwell.passes.graph.defer_softmax_scale import DeferSoftmaxScale
from stepwell.passes.graph.fold_scales import FoldScales
from stepwell.passes.graph.hoist_weights import HoistWeights
from stepwell.passes.graph.lift_conv1d import LiftConv1d
from stepwell.passes.graph.split_phases import SplitPhases
from stepwell.passes.graph.unfold_depth import UnfoldDepth
from stepwell.passes.graph.winograd import Winograd
from stepwell.passes.quantization.contract_integers import ContractIntegers
from stepwell.passes.quantization.fold_requantization import FoldRequantization
from stepwell.passes.quantization.move_quantized import MoveQuantized
from stepwell.runtime.errors import UsageError

LEVELS = range(5)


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
        (2, MoveQuantized()),
        (2, ContractIntegers()),
        (2, FoldRequantization()),
        (1, FoldScales()),
        (1, SplitPhases()),
        (2, StreamAttention()),
        (2, AssignLayouts()),
        (3, UnfoldDepth()),
        (3, LiftConv1d()),
        (2, AbsorbTransposes()),
        (2, SinkReshapes()),
        (3, DeferSoftmaxScale()),
        (3, Winograd()),
        *((2, each) for each in packing),
        (1, Upstream("cse")),
        (1, HoistWeights()),
    ]
    return tuple(each for least, each in passes if level >= least)
