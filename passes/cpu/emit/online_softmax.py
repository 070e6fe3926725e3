"""What both forms of attention share: a softmax whose peak grows from block to block."""

from collections.abc import Callable, Sequence

import numpy as np
from mlir import ir

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.extents import most
from stepwell.dialects.ir.affine import Affine, ceil_div
from stepwell.dialects.ir.vector import Values, width_of
from stepwell.dialects.linalg import Reduction
from stepwell.dialects.scalar import Const, Expr, at_least, decay, number, select
from stepwell.passes.graph.defer_softmax_scale import share_of
from stepwell.passes.nests.attention_reader import AttentionKernel
from stepwell.passes.nests.evaluator import Evaluator, Lanes, Operand
from stepwell.passes.nests.nest import Reduced

# The peak starts finite, so that a block of -inf weighs nothing, and is no NaN.
LOWEST = Const(float(np.finfo(FLOAT32).min), FLOAT32)
ZERO = Const(0, FLOAT32)
SUM = Reduction.of("add", FLOAT32)
_VANISHING = 200  # so far below the peak, a score's power is 0

_FIRST, _SECOND = (Operand(number, FLOAT32) for number in range(2))


class OnlineSoftmax:
    def __init__(self, evaluator: Evaluator, kernel: AttentionKernel, block: int) -> None:
        self._evaluator, self._builder = evaluator, evaluator.builder
        self._kernel, self._block, self._ceiling = kernel, block, kernel.ceiling
        self._larger, self._decay = at_least(_FIRST, _SECOND), decay(_FIRST - _SECOND)
        # The powers then add up to at most 1, so no sum is larger than the largest value.
        self._power = self._decay * share_of(kernel.keys, FLOAT32)
        self._quotient = _FIRST / (_SECOND + number(most(0, 1 - kernel.keys), FLOAT32))
        if kernel.drops_nans:
            self._quotient = select(_SECOND > 0, self._quotient, 0)
        is_hidden = self._ceiling and self._ceiling < _FIRST - _VANISHING
        self._visible = is_hidden and select(is_hidden, ZERO, 1)

    def for_blocks(self, body: Callable[[Affine, Affine], None]) -> None:
        """With the first key of each, and their count."""
        builder, keys, size = self._builder, self._kernel.keys, self._block
        builder.for_(
            ceil_div(keys, size), lambda n: body(n * size, builder.at_most(keys - n * size, size))
        )

    def score(self, product: ir.Value, at: Lanes) -> ir.Value:
        return self._evaluator.evaluate(self._kernel.score, at, {Reduced(FLOAT32): product})

    def larger(self, peak: ir.Value, score: ir.Value) -> ir.Value:
        """A NaN reaches the result through its power instead."""
        return self._of(self._larger, peak, score)

    def power(self, score: ir.Value, peak: ir.Value) -> ir.Value:
        return self._of(self._power, score, peak)

    def fading(self, old_peak: ir.Value, peak: ir.Value) -> ir.Value:
        """What the sums of earlier blocks are scaled by."""
        return self._of(self._decay, old_peak, peak)

    def finish(self, weighted: ir.Value, total: ir.Value) -> ir.Value:
        """With no keys, it is 0."""
        return self._of(self._quotient, weighted, total)

    def store(self, value: ir.Value, at: Lanes) -> None:
        result = self._evaluator.evaluate(self._kernel.result, at, {Reduced(FLOAT32): value})
        self._evaluator.store(result, self._kernel.output, at)

    def unless_hidden(
        self,
        count: Affine,
        places: Callable[[Affine], Sequence[tuple[Lanes, ir.Value]]],
        body: Callable[[], None],
    ) -> None:
        """Skip a block that the mask hides. `places` gives a key's points, each with its peak."""
        builder, evaluator, visible = self._builder, self._evaluator, self._visible
        if visible is None:
            return body()

        def add(key: Affine, seen: Values) -> Values:
            for at, peak in places(key):
                shown = evaluator.evaluate(visible, at, {_FIRST: peak})
                seen = [builder.op("arith.addf", *seen, shown)]
            return seen

        def is_shown(keys: Affine | int) -> ir.Value:
            (seen,) = builder.fold(
                keys, [builder.constant(ZERO, places(Affine())[0][0].width)], add
            )
            return builder.less(builder.constant(ZERO), evaluator.across_lanes(SUM, seen))

        by_first = is_shown(1)  # which settles it for most blocks
        return builder.if_(
            builder.either(by_first, lambda: [by_first], lambda: [is_shown(count)]), body
        )

    def _of(self, formula: Expr, first: ir.Value, second: ir.Value) -> ir.Value:
        lanes = Lanes((), 0, width_of(first))
        return self._evaluator.evaluate(formula, lanes, {_FIRST: first, _SECOND: second})
