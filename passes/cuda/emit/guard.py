"""The guard of a Winograd layer on a GPU: a thread convolves its tile if that is not safe."""

import functools
import itertools
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.algorithms.winograd import WinogradLayer
from stepwell.dialects.algorithms.winograd_guard import Guard
from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.gpu import DeviceBuilder
from stepwell.dialects.ir.vector import Values
from stepwell.dialects.linalg import Point
from stepwell.dialects.scalar import Const
from stepwell.passes.nests.nest import Buffer
from stepwell.passes.nests.winograd_reader import Fallback

Tile = dict[tuple[int, int], ir.Value]


@dataclass(frozen=True)
class GuardEmitter:
    builder: DeviceBuilder
    layer: WinogradLayer
    fallback: Fallback

    def corrected(self, tile: Tile, place: Point, feature: Affine) -> Tile:
        """`tile` if it is safe, else the direct sums. `place` is in the layer's grid."""
        builder, (down, across) = self.builder, self.layer.axes
        corner = place[0], place[1] * down.step, place[2] * across.step
        is_safe, zero = self._is_safe(corner), builder.constant(Const(0, FLOAT32))
        starts = [builder.choose(is_safe, value, zero) for value in tile.values()]
        # The loop over the channels makes no trip for a safe tile.
        trips = builder.choose(is_safe, builder.index(0), builder.index(self.layer.channels))
        add = functools.partial(self._add_channel, list(tile), corner, feature)
        sums = builder.fold(builder.variable(trips, self.layer.channels + 1), starts, add)
        return dict(zip(tile, sums, strict=True))

    def _is_safe(self, corner: Point) -> Values:
        """Conditions that all hold for a safe tile."""
        builder, guard, (image, top, left) = self.builder, Guard(self.layer), corner
        energy = functools.partial(self._load, self.fallback.pixel_energies, image)
        span = itertools.product(*map(range, self.layer.spans))
        whole = functools.reduce(
            functools.partial(builder.op, "arith.addf"),
            [energy(top + i, left + j) for i, j in span],
        )
        anchors = [
            energy(*map(builder.at_most, (top + i, left + j), guard.last_anchor))
            for i, j in guard.anchors
        ]
        limit = builder.constant(Const(guard.limit, FLOAT32))
        return [builder.less(whole, builder.op("arith.mulf", each, limit)) for each in anchors]

    def _add_channel(
        self,
        outputs: list[tuple[int, int]],
        corner: Point,
        feature: Affine,
        channel: Affine,
        sums: Values,
    ) -> Values:
        """A GPU's layers have stride 1, and their filters one chunk of one-feature panels."""
        fallback, (image, top, left) = self.fallback, corner
        for r, s in itertools.product(*map(range, self.layer.kernel)):
            weight = self._load(fallback.filters, 0, feature, r, s, channel, 0)
            pixels = [
                self._load(fallback.image, image, top + i + r, left + j + s, channel)
                for i, j in outputs
            ]
            terms = zip(pixels, sums, strict=True)
            sums = [self.builder.multiply_add(pixel, weight, total) for pixel, total in terms]
        return sums

    def _load(self, buffer: Buffer, *indices: Affine | int) -> ir.Value:
        return self.builder.load(buffer.memory, buffer.at(*map(Affine.of, indices)).offset)
