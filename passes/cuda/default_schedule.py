"""The default schedule of each kernel, from its shapes and the size of the GPU."""

from stepwell.dialects.device import PIECE_BYTES, WARP, Gpu
from stepwell.passes.cuda.choose_gemm import gemm_schedule
from stepwell.passes.cuda.emit_threads import vector_loop
from stepwell.passes.cuda.gemm import ROW_BYTES, Gemm
from stepwell.passes.cuda.kernel import Kernel
from stepwell.passes.cuda.results import result_width
from stepwell.passes.cuda.schedule import Schedule, TeamSchedule, ThreadSchedule
from stepwell.passes.nests.nest import Access, Nest, formula_size

_BUSY_THREADS = 1024  # on each multiprocessor, to hide the latency of memory
_LARGEST_TEAM = 512
_LONG_REDUCTION = 128
_MOST_ROWS = 4
_SECTOR_BYTES = 32  # the least that memory delivers
_CODE_BUDGET = 600  # scalar ops that the formulas of one thread may come to
_TERMS_IN_FLIGHT = 288  # elements, each of which may need a register


def default_schedule(kernel: Kernel, gpu: Gpu) -> Schedule:
    nest = kernel.main
    if not isinstance(nest, Nest):
        return ThreadSchedule()
    if (gemm := Gemm.of(nest)) and gemm.is_worth_tiling:
        return gemm_schedule(gemm, gpu)
    return _team_schedule(nest, gpu) or _thread_schedule(nest, gpu)


def _team_schedule(nest: Nest, gpu: Gpu) -> TeamSchedule | None:
    """For a reduction that runs along memory, or whose results alone would leave the GPU idle."""
    terms, results = nest.count(nest.reduced), nest.count(nest.parallel)
    if not nest.reduced or terms < WARP:
        return None
    last, wanted = nest.reduced[-1], gpu.multiprocessors * _BUSY_THREADS // results
    largest = max(nest.term_accesses, key=lambda each: each.buffer.layout.span, default=None)
    if largest and largest.stride(last) == 1 and nest.extents[last] >= WARP // 4:
        width = _widest_load(largest, last, nest.extents[last])
    elif terms >= _LONG_REDUCTION and wanted >= WARP:
        width = 1
    else:
        return None
    vectors = terms // width
    most = min(_LARGEST_TEAM, max(WARP, min(wanted, vectors // 4)), vectors)
    team = 1 << (most.bit_length() - 1)
    return TeamSchedule(team, width, unroll=_divisor_up_to(4, vectors // team))


def _widest_load(access: Access, loop: int, extent: int) -> int:
    width = PIECE_BYTES // access.dtype.itemsize
    while width > 1 and (extent % width or not access.is_aligned(loop, width)):
        width //= 2
    return width


def _thread_schedule(nest: Nest, gpu: Gpu) -> ThreadSchedule:
    results, busy = nest.count(nest.parallel), gpu.multiprocessors * _BUSY_THREADS
    width = result_width(nest, vector_loop(nest))
    while width > 1 and nest.count(nest.reduced) >= WARP and results // width < busy // 8:
        width //= 2  # more threads, each with the same long loop
    ops = width * (1 + formula_size(nest.result) + formula_size(nest.term))
    row_loop, rows = _rows(nest)
    while rows > 1 and (rows * ops > _CODE_BUDGET or results // (width * rows) < busy):
        rows //= 2
    return ThreadSchedule(
        width=width, rows=rows, row_loop=row_loop, unroll=_unroll(nest, rows * width)
    )


def _rows(nest: Nest) -> tuple[int, int]:
    """The loop along which a thread takes several vectors, and how many at most."""
    *others, last = nest.parallel or [nest.spare]
    for access in nest.result_accesses:  # a transposed operand is read by whole sectors
        along = [loop for loop in others if access.stride(loop) == 1]
        if along and access.stride(last) not in (0, 1, None):
            return along[0], min(nest.extents[along[0]], _SECTOR_BYTES // access.dtype.itemsize)
    size = nest.output.dtype.itemsize
    apart = [loop for loop in others if nest.output.offset.factor(loop) * size >= ROW_BYTES]
    return (apart[-1], min(_MOST_ROWS, nest.extents[apart[-1]])) if apart else (-1, 1)


def _unroll(nest: Nest, elements: int) -> tuple[int, ...]:
    """Inner loops are unrolled whole while they fit, so that neighbouring rows share loads."""
    room = max(1, _TERMS_IN_FLIGHT // (elements * (formula_size(nest.term) // 4 + 1)))
    factors: list[int] = []
    for extent in reversed(nest.extents_of(nest.reduced)):
        factors.append(_divisor_up_to(min(room, 16), extent))
        room = room // extent if factors[-1] == extent else 1
    return tuple(reversed(factors))


def _divisor_up_to(most: int, count: int) -> int:
    """The largest factor that leaves no remainder, or a remainder that is small beside `count`."""
    return (
        max(n for n in range(1, max(1, most) + 1) if count % n == 0 or count > 8 * n)
        if count
        else 1
    )
