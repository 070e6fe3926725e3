"""Reads a tensor's element as the formula that makes it, through reshapes and slices."""

from collections.abc import Callable, Sequence

from stepwell.dialects.builtin import Shape
from stepwell.dialects.ir.affine import Affine, delinearize, linearize
from stepwell.dialects.ir.layout import row_major_strides
from stepwell.dialects.ir.tensor import Load, Reshape, Slice, Tensor, fill_value, reshape_groups
from stepwell.dialects.linalg import Generic
from stepwell.dialects.scalar import Expr, map_indices, rewrite

_MOST_GENERICS = 64  # a formula that reads its operands at several points can grow exponentially

Wanted = Callable[[Load, Generic], bool]


def inlined(root: Expr, extents: Shape, wanted: Wanted, most: int = _MOST_GENERICS) -> Expr:
    """With each elementwise result that is `wanted` computed in place. `extents` are the loops'.

    A view is looked through only where such a result lies behind it.
    """
    done: dict[Expr, Expr] = {}
    budget = iter(range(most))

    def formula(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.map is None:
            return node
        if node not in done:
            tensor, at = behind_views(node.tensor, node.map)
            generic = Generic.of(tensor.producer)
            is_wanted = generic and not generic.window and wanted(node, generic)
            if generic and is_wanted and next(budget, None) is not None:
                body = map_indices(generic.body, lambda i: i.substitute(at).simplify(extents))
                done[node] = rewrite(body, formula)
            else:
                done[node] = fill_value(tensor) or node
        return done[node]

    return rewrite(root, formula)


def behind_views(tensor: Tensor, at: Sequence[Affine]) -> tuple[Tensor, Sequence[Affine]]:
    """The tensor that holds an element, and the element's place in it."""
    while True:
        if view := Reshape.of(op := tensor.producer):
            is_cast = op is not None and op.name == "tensor.cast"
            tensor, at = view.source, at if is_cast else _unshaped(view, at)
        elif part := Slice.of(op):
            box = zip(at, part.steps, part.starts, strict=True)
            tensor, at = part.source, [index * step + start for index, step, start in box]
        else:
            return tensor, at


def _unshaped(view: Reshape, at: Sequence[Affine]) -> list[Affine]:
    point = [Affine()] * view.source.rank
    for old, new in reshape_groups(view.source.shape, view.shape):
        new = [axis for axis in new if view.shape[axis] != 1]
        old = [axis for axis in old if view.source.shape[axis] != 1]
        strides = row_major_strides(tuple(view.shape[axis] for axis in new))
        position = linearize([at[axis] for axis in new], strides)
        indices = delinearize(position, [view.source.shape[axis] for axis in old])
        for axis, index in zip(old, indices, strict=True):
            point[axis] = index
    return point
