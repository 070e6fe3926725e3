"""The geometry of a sliding window along one axis.

Conv, ConvTranspose and the pools use it for every axis of every rank.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from stepwell.dialects.extents import least, most, upper_bound
from stepwell.dialects.ir.affine import Affine, ceil_div


@dataclass(frozen=True)
class WindowAxis:
    """`taps` elements, `dilation` apart, that slide by `stride` over `size` padded elements."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        """The distance from a window's first element to just past its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def output_size(self) -> int:
        slack = self.pad_before + self.size + self.pad_after - self.span
        if not self.ceil_mode:
            return slack // self.stride + 1
        # The last window may overhang, but must start before the trailing padding.
        starts = ceil_div(self.pad_before + self.size, self.stride)
        return least(ceil_div(slack, self.stride) + 1, starts)

    @property
    def reach_after(self) -> int:
        """How far the last window reaches past the input: the padding that is really read.

        Where that varies with an open size, it is the most that any size reads.
        """
        end = (self.output_size - 1) * self.stride + self.span
        reach = most(0, end - self.pad_before - self.size)
        return reach if math.isinf(furthest := upper_bound(reach)) else int(furthest)

    def position(self, output: Affine, tap: Affine) -> Affine:
        """Where a tap of a window lies in the padded input."""
        return output * self.stride + tap * self.dilation

    def same_padded(self, odd_after: bool) -> WindowAxis:
        """Padded to give `ceil(size / stride)` outputs, as SAME_UPPER and SAME_LOWER are."""
        outputs = ceil_div(self.size, self.stride)
        total = most(0, (outputs - 1) * self.stride + self.span - self.size)
        return replace(self._with_total_padding(total, odd_after), ceil_mode=False)

    def transposed_size(self, output_padding: int) -> int:
        """The output size of a transposed convolution, whose padding crops its output."""
        full = (self.size - 1) * self.stride + self.span + output_padding
        return full - self.pad_before - self.pad_after

    def cropped_to(self, output_size: int, output_padding: int, odd_after: bool) -> WindowAxis:
        """Padded so that a transposed convolution has `output_size` outputs."""
        full = replace(self, pad_before=0, pad_after=0).transposed_size(output_padding)
        cropped = self._with_total_padding(most(0, full - output_size), odd_after)
        return replace(cropped, pad_after=cropped.pad_after - most(0, output_size - full))

    def _with_total_padding(self, total: int, odd_after: bool) -> WindowAxis:
        before = total // 2 if odd_after else total - total // 2
        return replace(self, pad_before=before, pad_after=total - before)
