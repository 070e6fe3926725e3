"""Rotary position embeddings."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.dialects.builtin import FLOAT32
from stepwell.dialects.extents import Extent
from stepwell.dialects.ir.affine import Affine
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.tensor import Slice, Tensor
from stepwell.dialects.onnx.conversion.node import Node
from stepwell.dialects.onnx.operators.indexing import gathered
from stepwell.dialects.scalar import Expr, Index, select


@dataclass(frozen=True)
class Rotation:
    """The cosine and sine for each token and pair of features: [tokens, pairs], or by batch too."""

    cosines: Tensor
    sines: Tensor
    is_interleaved: bool

    @staticmethod
    def of_run(
        node: Node, tables: tuple[Tensor, Tensor], first: Extent, count: Extent, interleaved: bool
    ) -> "Rotation":
        """For `count` positions in a row."""
        rows, pairs = tables[0].shape
        node.require(first + count <= rows, f"cos_cache has only {rows} positions")

        def run(table: Tensor) -> Tensor:
            view = Slice(table, (first, 0), (count, pairs), (1, 1))
            return node.once(("rows", table, first, count), view.build)

        return Rotation(run(tables[0]), run(tables[1]), interleaved)

    @staticmethod
    def at(
        node: Node, tables: tuple[Tensor, Tensor], positions: Tensor, interleaved: bool
    ) -> "Rotation":
        def rows(table: Tensor) -> Tensor:
            key = "rows", table, positions
            return node.once(key, lambda: gathered(node, table, positions, 0, from_end=False))

        return Rotation(rows(tables[0]), rows(tables[1]), interleaved)

    def element(
        self, head: Callable[[Affine], Expr], size: int, batch: Affine, token: Affine, n: Affine
    ) -> Expr:
        """Feature n of a head of `size` features, once rotated. Those past the pairs stay."""
        pairs = self.cosines.shape[-1]
        is_partial = 2 * pairs < size
        own = n % (2 * pairs) if is_partial else n
        if self.is_interleaved:
            pair, side, step = own // 2, own % 2, 1
        else:
            pair, side, step = own % pairs, own // pairs, pairs
        partner = pair * (1 + self.is_interleaved) + (1 - side) * step
        at = [batch, token, pair][-self.cosines.rank :]
        cosine, sine = cast(self.cosines[at], FLOAT32), cast(self.sines[at], FLOAT32)
        turned = head(n) * cosine + head(partner) * select(Index(side) < 1, -sine, sine)
        return select(Index(n) < 2 * pairs, turned, head(n)) if is_partial else turned


def angle_tables(node: Node, position: int, head_size: int) -> tuple[Tensor, Tensor]:
    """The inputs cos_cache, at `position`, and sin_cache."""
    cosines, sines = node.input(position), node.input(position + 1)
    problem = (
        f"cos_cache {list(cosines.shape)} and sin_cache {list(sines.shape)} "
        f"do not suit heads of {head_size}"
    )
    node.require(cosines.rank == 2 and 0 < 2 * int(cosines.shape[1]) <= head_size, problem)
    return cosines, node.shaped(sines, cosines.shape, problem)
