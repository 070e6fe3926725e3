"""python -m fuzzing.graphs.planted: plants bugs in turn, and has the generator find each."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

from fuzzing import campaign
from fuzzing.graphs.search import OPEN, example, failure_of, shrunk
from fuzzing.graphs.trial import warm_up
from stepwell.dialects.algorithms import winograd_guard
from stepwell.dialects.extents import hint
from stepwell.dialects.linalg import compute
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.dialects.onnx.conversion.widening import Rounded, as_stored
from stepwell.dialects.onnx.operators import convolution
from stepwell.dialects.scalar import Const
from stepwell.dialects.views.window import WindowAxis
from stepwell.passes.cpu.emit.tiles import NestEmitter
from stepwell.passes.cuda.emit.tiles import BlockTile
from stepwell.passes.graph import fold_scales
from stepwell.passes.memory import open_arena
from stepwell.passes.memory.arena import Allocation
from stepwell.passes.nests import approximations


@dataclass(frozen=True)
class Bug:
    owner: object
    name: str
    faulty: Callable | int
    """Takes the place of `owner.name`. A function is given the original first."""
    family: str = "cpu"

    @contextlib.contextmanager
    def planted(self):
        """With a cache of its own, since a cache's keys know only of the source."""
        right = getattr(self.owner, self.name)

        def faulty(*arguments, **options):
            return self.faulty(right, *arguments, **options)

        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, STEPWELL_CACHE_DIR=cache),
            mock.patch.object(self.owner, self.name, faulty if callable(right) else self.faulty),
        ):
            yield


def _third_group_confused(right, filters, groups):
    """A ConvTranspose's third group, and each after it, takes the filters of an earlier one."""
    grouped, features = right(filters, groups), filters.shape[1]
    if groups < 3:
        return grouped
    return compute(grouped.shape, lambda at: grouped[at[0] % (2 * features), *at[1:]])


def _odd_padding_misplaced(right, axis, odd_after):
    """SAME padding puts its odd element on the wrong side, where the image's size is odd."""
    return right(axis, odd_after != (axis.size % 2 == 1))


def _second_reader_forgotten(right, allocation, step):
    """A buffer is given up once one kernel has written it and one has read it."""
    if allocation.first is None or allocation.last == allocation.first:
        right(allocation, step)


def _last_row_tile_dropped(right, emitter):
    """Where the schedule has blocks of rows, and the last block is one tile."""
    counts, block = emitter._row_counts, emitter._schedule.row_block
    counts[-1] -= counts[-1] > block > 1 and counts[-1] % block == 1
    right(emitter)


def _edge_columns_unguarded(right, tile, number, width=1):
    """A GPU's last tile of a matrix product also stores the columns that are past the edge."""
    return right(tile, number, width)[0], []


def _quotient_by_a_reciprocal(right, step, value, feature):
    """An error in the last bit, which spoils a quotient that is a whole number."""
    if step.op != "arith.divf":
        return right(step, value, feature)
    return value * right(step, Const(1, value.dtype), feature)


def _nan_lost(right, op, left, other, fast_math):
    """A maximum or a minimum keeps a NaN only if it comes first."""
    return right(op, left, other, True)


def _float16_rounded(right, tensor, dtype):
    """Between any two nodes."""
    return as_stored(right(tensor, dtype))


def _small_sizes_unguarded(right, emitter, count):
    """The last tile is moved back even where an open extent is less than one tile."""
    return True


def _slot_chosen_by_hint(right, slot, size):
    """A buffer takes a slot that is large enough only at the typical sizes."""
    return any(hint(size) <= hint(each) for each in slot.sizes)


def _never_stretched(right, node, own, wanted):
    """An open extent is taken not to be 1."""
    return int(own != 1)


BUGS = {
    "groups": Bug(convolution, "_as_conv_filters", _third_group_confused),
    "odd size": Bug(WindowAxis, "same_padded", _odd_padding_misplaced),
    "second reader": Bug(Allocation, "use_at", _second_reader_forgotten),
    "schedule option": Bug(NestEmitter, "emit", _last_row_tile_dropped),
    "GPU tile edge": Bug(BlockTile, "column", _edge_columns_unguarded, "cuda"),
    # An outlier of -9999 then reaches its whole tile, though a NaN and 1e20 still do not.
    "leaking outlier": Bug(winograd_guard, "_WIDEST_RANGE", 2**20),
    "reciprocal": Bug(fold_scales._ScaleOp, "applied_to", _quotient_by_a_reciprocal),
    "lost NaN": Bug(approximations, "extreme", _nan_lost),
    "float16": Bug(Rounded, "from_float32", _float16_rounded),
    "small size": Bug(NestEmitter, "_has_columns", _small_sizes_unguarded, OPEN),
    "trusted hint": Bug(open_arena._Slot, "holds", _slot_chosen_by_hint, OPEN),
    "open broadcast": Bug(Node, "_step", _never_stretched, OPEN),
}


def is_exposed_by(bug, seed):
    """Whether the seed's graph compiles and fails with the bug, and passes without it."""
    graph, way = example(seed, bug.family)
    with bug.planted():
        fails = failure_of(graph, way)
    return bool(fails) and "CompilerError" not in fails and not failure_of(graph, way)


def _hunt(name, seeds):
    bug = BUGS[name]
    seed = next((each for each in seeds if is_exposed_by(bug, each)), None)
    if seed is None:
        print(f"{name}: NOT FOUND in {len(seeds)} graphs")
        return False
    with bug.planted():
        graph, _, failure = shrunk(seed, bug.family, seconds=20)
    before = len(example(seed, bug.family)[0].nodes)
    print(
        f"{name}: found by graph {seeds.index(seed) + 1}, seed {seed}; {before} nodes shrank to "
        f"{[node.op_type for node in graph.nodes]}\n  {failure.splitlines()[-1]}",
        flush=True,
    )
    return True


def main():
    parser = campaign.parser("Find planted bugs. The count is the most graphs for each.", 2000)
    parser.add_argument("--bug", choices=BUGS, action="append", help="default: all")
    arguments = parser.parse_args()
    warm_up()
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    found = [_hunt(name, seeds) for name in arguments.bug or BUGS]
    return 0 if all(found) else 1


if __name__ == "__main__":
    sys.exit(main())
