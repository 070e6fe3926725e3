"""The checked mode catches faults that are planted in a kernel, and that a plain run survives."""

import signal
from dataclasses import dataclass

import numpy as np
import pytest
from mlir import ir

import stepwell
from stepwell.dialects.ir import func
from support.checked_mode import GUARDS, checked_mode
from support.forking import in_child
from support.models import graph

CASE = graph("float[37] x, float[37] w_", "y = Add (x, w_)")
EXPECTED = CASE.feeds["x"] + CASE.weights["w_"]
X, W, Y = range(3)
_MOVE = """
func.func @f({arguments}) {{
  %from = arith.constant {source[1]} : index
  %to = arith.constant {target[1]} : index
  %value = memref.load %a{source[0]}[%from] : {types[0]}
  memref.store %value, %a{target[0]}[%to] : {types[1]}
  return
}}"""


@dataclass(frozen=True)
class PlantMove(stepwell.Pass):
    """Ends the kernel with a copy of one element. Each place is an argument and an index."""

    source: tuple
    target: tuple
    alone: bool

    def apply(self, module):
        (kernel,) = func.kernels(module)
        types = [each.type for each in kernel.arguments]
        text = _MOVE.format(
            arguments=", ".join(f"%a{n}: {each}" for n, each in enumerate(types)),
            types=[types[self.source[0]], types[self.target[0]]],
            source=self.source,
            target=self.target,
        )
        for op in reversed(kernel.operations) if self.alone else ():
            op.erase()
        planted = func.functions(other := ir.Module.parse(text))["f"]
        for theirs, ours in zip(planted.arguments, kernel.arguments, strict=True):
            theirs.replace_all_uses_with(ours)
        for op in planted.operations:
            op.move_before(kernel.terminator)
        del other


def planted(source, target, alone=False):
    plant = PlantMove(source, target, alone)
    return stepwell.compile(CASE.model, pipeline=lambda p: p.insert_after("emit-kernels", plant))


@pytest.mark.parametrize("guard", GUARDS)
def test_sound_code_is_left_alone(guard):
    case = graph("float[5,8] x, float[8,19] w_", "p = MatMul (x, w_)  y = Softmax (p)")
    expected = stepwell.compile(case.model).run(case.feeds)["y"]
    with checked_mode(guard):
        np.testing.assert_array_equal(stepwell.compile(case.model).run(case.feeds)["y"], expected)


@pytest.mark.parametrize(
    ("source", "target", "guard"),
    [
        pytest.param((X, 37), (Y, 0), "trailing", id="read past an input"),
        pytest.param((X, -1), (Y, 0), "leading", id="read before an input"),
        pytest.param((W, 48), (Y, 0), "trailing", id="read past the weights"),
        pytest.param((X, 0), (Y, 37), "trailing", id="write past an output"),
        pytest.param((W, 0), (X, 0), "trailing", id="write to an input"),
        pytest.param((X, 0), (W, 0), "trailing", id="write to a weight"),
    ],
)
def test_a_stray_access_is_a_segmentation_fault(source, target, guard):
    model = planted(source, target)
    with checked_mode(guard):
        assert in_child(lambda: model.run(CASE.feeds)) in (-signal.SIGSEGV, -signal.SIGBUS)


def test_a_stray_write_away_from_the_guard_is_noticed():
    with checked_mode("trailing"), pytest.raises(AssertionError, match="wrote outside output 0"):
        planted((X, 0), (Y, -1)).run(CASE.feeds)


def test_stale_memory_is_nan():
    model, out = planted((Y, 1), (Y, 0), alone=True), {"y": EXPECTED.copy()}
    assert np.isfinite(model.run(CASE.feeds, out)["y"]).all()
    with checked_mode():
        assert np.isnan(model.run(CASE.feeds, out)["y"]).all()
