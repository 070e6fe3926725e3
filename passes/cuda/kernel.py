"""A kernel as the GPU's emitters take it."""

from dataclasses import dataclass

from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.func import Function
from stepwell.dialects.scalar import indices_of
from stepwell.passes.cuda.gemm import Gemm
from stepwell.passes.nests.attention_reader import AttentionKernel
from stepwell.passes.nests.chain import Chain
from stepwell.passes.nests.nest import Nest
from stepwell.passes.nests.reader import Declined, ScatterLoop, read_parts
from stepwell.passes.nests.winograd_reader import WinogradKernel, WinogradTransform
from stepwell.runtime.errors import UnsupportedError

# Half of int32's range, which leaves room for partial sums of an index and for rounding up grids.
_NARROW_INDEX_LIMIT = 1 << 30


@dataclass(frozen=True)
class Kernel:
    main: Nest | Chain | WinogradTransform | ScatterLoop
    """What decides the grid."""
    fills: tuple[Nest, ...]
    """Borders of pads, which the same threads fill afterwards."""
    needs_wide_indices: bool


def read_kernel(function: Function) -> Kernel:
    parts = read_parts(function)
    if isinstance(parts, Declined) or isinstance(parts[0], WinogradKernel | AttentionKernel):
        why = parts.why if isinstance(parts, Declined) else "its stages are joined as for a CPU"
        raise UnsupportedError(f"@{function.name} cannot run on a GPU ({why}). Use a CPU target.")
    main, fills = parts[0], tuple(part.merged() for part in parts[1:] if isinstance(part, Nest))
    reach = max(argument.type.shape[0] for argument in function.arguments)
    if isinstance(main, Nest):
        # The copy engine needs each reduction loop on an axis of its own.
        gemm = Gemm.of(main)
        main = main.merged(reduced_too=not (gemm and gemm.is_worth_tiling))
        reach = max(reach, _largest_index(main))
    elif isinstance(main, Chain):
        reach = max(reach, *(_largest_index(stage.nest) for stage in main.stages))
    return Kernel(main, fills, reach >= _NARROW_INDEX_LIMIT)


def _largest_index(nest: Nest) -> int:
    indices: list[Affine] = indices_of(nest.result) + (indices_of(nest.term) if nest.term else [])
    indices += [division.numerator for index in indices for division in index.divisions]
    ends = [abs(end) for index in indices for end in index.bounds(nest.extents)]
    return max(nest.count(nest.parallel), nest.count(nest.reduced), *ends)
