import itertools
import re

import numpy as np

from stepwell.passes.memory.arena import Allocation, assign_offsets
from support.models import constant, graph
from support.passes import checked_kernels


def planned_main(inputs, nodes, outputs="y"):
    return checked_kernels(graph(inputs, nodes, outputs), "plan-memory").function("main")


def arena_size(main):
    return int(re.findall(r"%arg\d+: memref<(\d+)xi8>", main.text)[-1])


def test_a_chain_needs_room_for_two_activations():
    nodes = " ".join(f"t{n + 1} = MatMul (t{n}, w_)" for n in range(6))
    main = planned_main("float[16,16] t0, float[16,16] w_", nodes, "t6")
    assert arena_size(main) == 2 * 16 * 16 * 4
    assert "tensor" not in main


def test_kernels_write_straight_into_a_concat_that_is_an_output():
    main = planned_main("float[2,8] x", "a = Exp (x)  b = Neg (x)  y = Concat <axis = 1> (a, b)")
    assert (main.calls, arena_size(main)) == (["map", "map"], 0)


def test_a_pad_costs_only_its_border():
    nodes = f"a = Exp (x)  {constant('pads', [1, 2, 0, 1])}  y = Pad (a, pads)"
    assert planned_main("float[2,8] x", nodes).calls == ["map", "halo"]


def test_slices_and_reshapes_are_views():
    nodes = f"""{constant("shape", [4, 4])} {constant("start", [1, 1])} {constant("end", [3, 3])}
                square = Reshape (x, shape)  part = Slice (square, start, end)  y = Exp (part)"""
    assert planned_main("float[2,8] x", nodes).calls == ["map"]


def test_an_input_that_is_an_output_is_copied():
    assert planned_main("float[2,8] x", "y = Identity (x)").calls == ["copy"]


def test_allocations_that_live_at_once_never_overlap():
    generator = np.random.default_rng(0)
    rows = generator.integers(1, [5000, 40, 8], (100, 3)).tolist()
    allocations = [Allocation(size, first, first + length) for size, first, length in rows]
    total = assign_offsets(allocations)
    assert max(each.offset + each.size for each in allocations) <= total
    assert total < sum(each.size for each in allocations) / 3
    for a, b in itertools.combinations(allocations, 2):
        apart = a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
        assert apart or not set(a.steps) & set(b.steps)
