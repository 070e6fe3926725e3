from stepwell.dialects.ir import affine
from stepwell.passes.nests.loop_space import LoopSpace

X = affine.loop(0)


def test_splitting_makes_a_quotient_and_its_remainder_linear():
    indices = [(X + 1) // 3, (X + 1) % 3]
    space = LoopSpace.of((10,)).split_divisions(indices)
    assert (space.extents, list(map(space.express, indices))) == ((4, 3), list(affine.loops(2)))


def test_divisions_that_no_split_can_agree_on_are_split_only_once():
    assert LoopSpace.of((14,)).split_divisions([X // 2, (X + 1) % 2]).extents == (8, 2)
