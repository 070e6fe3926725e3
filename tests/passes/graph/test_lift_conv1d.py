import pytest

from stepwell.passes.graph.assign_layouts import AssignLayouts
from stepwell.passes.graph.lift_conv1d import LiftConv1d
from support.models import graph
from support.passes import checked_kernels, ir_after


def layer(settings, filters="48,64,3", batch=1):
    nodes = f"c = Conv <{settings}> (x, w_, w_bias)  y = Relu (c)"
    return graph(f"float[{batch},64,201] x, float[{filters}] w_, float[48] w_bias", nodes)


@pytest.mark.parametrize(
    "case",
    [layer("pads = [1,1]"), layer("pads = [0,3]", "48,64,5", 2), layer("strides = [2]", "48,64,5")],
    ids=["3 taps", "5 taps", "stride 2"],
)
def test_a_line_and_its_epilogue_are_one_winograd_kernel(case):
    calls = checked_kernels(case, "plan-memory").function("main").calls
    assert [kind for kind in calls if kind != "halo"] == ["map", "winograd", "map"]


@pytest.mark.parametrize(
    "case",
    [layer("dilations = [2]"), layer("group = 2", "48,32,3"), layer("pads = [0,0]", "48,64,6")],
    ids=["dilated", "grouped", "too long"],
)
def test_a_line_that_winograd_cannot_take_stays_as_it_is(case):
    assert (
        ir_after(case, AssignLayouts(), LiftConv1d()).text == ir_after(case, AssignLayouts()).text
    )
