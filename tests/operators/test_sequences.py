import pytest

import stepwell
from support.models import graph
from support.referee import check

PRELUDE = """
    one = Constant <value_int = 1> ()
    three = Constant <value_int = 3> ()
    back = Constant <value_int = -2> ()
    rows = SplitToSequence <keepdims = 0> (x)
"""


def test_against_onnx_runtime():
    nodes = """
    blocks = SplitToSequence <axis = -1> (x, three)
    second = SequenceAt (blocks, one)
    fewer = SequenceErase (rows, back)
    row = SequenceAt (rows, one)
    pair = SequenceConstruct (row, row)
    more = SequenceInsert (fewer, v, back)
    scaled = SequenceMap (more, v) <body = g (float[4] a, float[4] b) => (float[4] c) {
        c = Mul (a, b)
    }>
    stacked = ConcatFromSequence <axis = -1, new_axis = 1> (scaled)
    count = SequenceLength (rows)
    none = SequenceEmpty ()
    grown = Loop (count, "", none) <body = g (int64 i, bool on, seq(float[4]) old)
            => (bool on, seq(float[4]) new) {
        item = SequenceAt (rows, i)
        negated = Neg (item)
        new = SequenceInsert (old, negated)
    }>
    chosen = If (flag) <
        then_branch = g () => (seq(float[4]) t) { t = Identity (grown) },
        else_branch = g () => (seq(float[4]) e) { e = Identity (pair) }>
    joined = ConcatFromSequence <axis = 0> (chosen)
    """
    inputs = "float[3,4] x, float[4] v, bool flag"
    case = graph(inputs, PRELUDE + nodes, "second, stacked, count, joined")
    for flag in True, False:
        case.feeds["flag"][...] = flag
        check(case, [0, 3])


@pytest.mark.parametrize(
    ("nodes", "error", "complaint"),
    [
        ("y = Identity (rows)", stepwell.UnsupportedError, "'y' is a sequence"),
        ("y = Neg (rows)", stepwell.ModelError, "cannot be seq"),
        ("y = SequenceAt (x, one)", stepwell.ModelError, "cannot be float32"),
        ("y = SequenceAt (rows, three)", stepwell.ModelError, "position 3 is out of range"),
        ("y = SequenceInsert (rows, one)", stepwell.ModelError, "cannot hold int64"),
        ("n = NonZero (x) y = SequenceAt (rows, one)", stepwell.UnsupportedError, "is a sequence"),
    ],
)
def test_misuse_is_refused(nodes, error, complaint):
    case = graph("float[3,4] x", PRELUDE + nodes)
    with pytest.raises(error, match=complaint):
        stepwell.compile(case.model).run(case.feeds)
