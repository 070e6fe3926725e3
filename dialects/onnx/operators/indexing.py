"""Gathers and scatters. An index out of range is clamped, and reported in the run's status."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from stepwell.dialects.algorithms.scatter import Scatter
from stepwell.dialects.builtin import BOOL, INT64
from stepwell.dialects.extents import all_of, equal, is_open, most
from stepwell.dialects.ir.affine import Affine, delinearize
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.layout import row_major_strides
from stepwell.dialects.ir.subscripts import clamped, floor_mod
from stepwell.dialects.ir.tensor import Pad, Slice, Tensor, as_index, reshape
from stepwell.dialects.linalg import Point, compute
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.scalar import Const, Expr, Index, arithmetic_op, select


@converts("Gather")
def gather(node: Node) -> Tensor:
    return gathered(node, node.input(0, least_rank=1), node.input(1), node.attribute("axis", 0))


def gathered(
    node: Node, source: Tensor, indices: Tensor, axis: int, from_end: bool = True
) -> Tensor:
    axis = node.axis(axis, source.rank)
    safe, end = checked_indices(node, indices, source.shape[axis], from_end), axis + indices.rank
    shape = (*source.shape[:axis], *indices.shape, *source.shape[axis + 1 :])
    return compute(shape, lambda at: source[*at[:axis], safe[at[axis:end]], *at[end:]])


@converts("GatherElements")
def gather_elements(node: Node) -> Tensor:
    source = node.input(0, least_rank=1)
    axis, safe = _element_indices(node)
    return compute(safe.shape, lambda at: source[*at[:axis], safe[at], *at[axis + 1 :]])


@converts("GatherND")
def gather_nd(node: Node) -> Tensor:
    source, indices = node.input(0, least_rank=1), node.input(1, least_rank=1)
    batch, lead = node.attribute("batch_dims", 0), indices.rank - 1
    problem = f"data and indices do not share {batch} batch dimensions"
    node.require(0 <= batch <= lead, problem)
    node.require_equal(source.shape[:batch], indices.shape[:batch], problem)
    columns = _coordinate_columns(node, indices, source.shape[batch:])

    def element(at: Point) -> Expr:
        return source[*at[:batch], *(column[at[:lead]] for column in columns), *at[lead:]]

    return compute((*indices.shape[:-1], *source.shape[batch + len(columns) :]), element)


@converts("ScatterND")
def scatter_nd(node: Node) -> Tensor:
    source, indices, updates = node.input(0, 1), node.input(1, 1), node.input(2)
    problem = f"updates {list(updates.shape)} do not suit indices {list(indices.shape)}"
    if is_open(indices.shape[lead := indices.rank - 1]):  # the ranks say what it must be
        depth = max(0, lead + source.rank - updates.rank)
        indices = node.shaped(indices, (*indices.shape[:-1], depth), problem)
    columns = _coordinate_columns(node, indices, source.shape)
    node.require_equal(updates.shape, (*indices.shape[:-1], *source.shape[len(columns) :]), problem)
    return _scatter(node, lambda at: [*(column[at[:lead]] for column in columns), *at[lead:]])


@converts("ScatterElements", "Scatter")
def scatter_elements(node: Node) -> Tensor:
    axis, safe = _element_indices(node)
    node.require_equal(safe.shape, node.input(2).shape, "indices and updates differ in shape")
    return _scatter(node, lambda at: [*at[:axis], safe[at], *at[axis + 1 :]])


@converts("TensorScatter")
def tensor_scatter(node: Node) -> Tensor:
    """Each place of the cache looks for its own update, so this is a gather."""
    cache, update, given = node.input(0, least_rank=2), node.input(1), node.optional(2)
    axis = node.axis(node.attribute("axis", -2), cache.rank)
    room, count = cache.shape[axis], update.shape[axis] if update.rank == cache.rank else -1
    problem = f"shapes {[list(t.shape) for t in node.inputs]} do not suit axis {axis}"
    node.require((count <= room) & (axis > 0), problem)
    update = node.shaped(update, (*cache.shape[:axis], count, *cache.shape[axis + 1 :]), problem)
    given = given and node.shaped(given, cache.shape[:1], problem)
    if is_open(count):  # so that there is an element to read and to discard, even of no update
        spare = tuple(most(0, 1 - count) if n == axis else 0 for n in range(cache.rank))
        update = Pad(update, (0,) * cache.rank, spare, Const(0, update.dtype)).build()
    circular = node.choice("mode", ["linear", "circular"]) == "circular"
    if given and not circular:
        fault = f"a write index is outside [0, {room - count}]"
        node.check(given, lambda start: (start >= 0) & (start <= room - count), fault)

    def element(at: Point) -> Expr:
        start = given[at[0]] if given else Const(0, INT64)
        number = Index(at[axis]) - (floor_mod(start, most(1, room)) if circular else start)
        number = select(number < 0, number + room, number) if circular else number
        written = update[*at[:axis], clamped(number, most(1, count)), *at[axis + 1 :]]
        return select((number >= 0) & (number < count), written, cache[at])

    return cache if update.is_empty else compute(cache.shape, element)


@converts("ReverseSequence")
def reverse_sequence(node: Node) -> Tensor:
    source, lengths = node.input(0, least_rank=2), node.input(1)
    time, batch = node.attribute("time_axis", 0), node.attribute("batch_axis", 1)
    problem = (
        f"time_axis {time}, batch_axis {batch} and lengths of shape {list(lengths.shape)} "
        f"do not suit shape {list(source.shape)}"
    )
    node.require({time, batch} == {0, 1}, problem)
    lengths = node.shaped(lengths, [source.shape[batch]], problem)
    steps = source.shape[time]
    node.check(lengths, lambda n: (n >= 0) & (n <= steps), f"a length is outside [0, {steps}]")

    def element(at: Point) -> Expr:
        length, step = clamped(lengths[at[batch]], steps + 1), Index(at[time])
        return source[*at[:time], select(step < length, length - 1 - step, step), *at[time + 1 :]]

    return compute(source.shape, element)


def checked_indices(node: Node, indices: Tensor, extent: int, from_end: bool = True) -> Tensor:
    """Indices from 0 to `extent` - 1, whatever `indices` holds. `from_end` allows negative ones."""
    node.require(equal(indices.size, 0) | (extent > 0), "an empty axis cannot be indexed")
    wide = (
        node.map(lambda index: cast(index, INT64), indices) if indices.dtype != INT64 else indices
    )
    least = -extent if from_end else 0
    fault = f"an index is outside [{least}, {extent - 1}]"
    known = node.main.folder.fold(wide) if is_open(extent) and not wide.is_empty else None
    if known is None:
        node.check(wide, lambda index: (index >= least) & (index < extent), fault)
    else:
        node.require((int(known.min()) >= least) & (int(known.max()) < extent), fault)
    return node.map(lambda i: clamped(select(i < 0, i + extent, i), extent), wide)


def _scatter(node: Node, target: Callable[[Point], Sequence[Affine | Expr]]) -> Tensor:
    """Write each update to the point of the data that `target` gives for it."""
    source, updates = node.input(0), node.input(2)
    kind = node.choice("reduction", ["none", "add", "mul", "max", "min", "mean"])
    if updates.is_empty:
        return source

    def flat_target(at: Point) -> Expr:
        indices = map(as_index, target(tuple(delinearize(at[0], updates.shape))))
        strides = row_major_strides(source.shape)
        return functools.reduce(Expr.__add__, map(Expr.__mul__, indices, strides))

    targets = compute([updates.size], flat_target)
    data, updates = reshape(source, [source.size]), reshape(updates, targets.shape)
    if kind == "mean":
        return reshape(_scatter_mean(node, data, targets, updates), source.shape)
    if source.dtype == BOOL and kind == "add":
        kind = "max"  # a sum of booleans is their `or`
    combine = None if kind == "none" else arithmetic_op(kind, source.dtype)
    return reshape(Scatter(data, targets, updates, combine).build(), source.shape)


def _scatter_mean(node: Node, data: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    """Each element's own value counts among its terms. An integer mean is rounded down."""
    if data.dtype == BOOL:
        node.invalid("booleans have no mean")
    wide = np.dtype(f"{data.dtype.kind}8")

    def summed(term: Callable[[Expr], Expr]) -> Tensor:
        start, terms = node.map(term, data), node.map(term, updates)
        return Scatter(start, targets, terms, arithmetic_op("add", wide)).build()

    def mean(total: Expr, count: Expr) -> Expr:
        quotient = total / count
        floored = select(quotient * count > total, quotient - 1, quotient)
        return cast(quotient if wide.kind == "f" else floored, data.dtype)

    return node.map(mean, summed(lambda x: cast(x, wide)), summed(lambda _: Const(1, wide)))


def _element_indices(node: Node) -> tuple[int, Tensor]:
    source, indices = node.input(0, least_rank=1), node.input(1)
    axis = node.axis(node.attribute("axis", 0), source.rank)
    extents = enumerate(zip(indices.shape, source.shape, strict=False))
    node.require(
        all_of(n <= limit for a, (n, limit) in extents if a != axis)
        & (indices.rank == source.rank),
        f"indices {list(indices.shape)} do not suit data {list(source.shape)}",
    )
    return axis, checked_indices(node, indices, source.shape[axis])


def _coordinate_columns(node: Node, indices: Tensor, extents: Sequence[int]) -> list[Tensor]:
    """The last axis of `indices`, as one checked tensor for each coordinate."""
    *lead, depth = indices.shape
    if depth > len(extents):
        node.invalid(f"indices have {depth} coordinates, but data has {len(extents)} axes to index")
    columns = (
        Slice(indices, (*[0] * len(lead), n), (*lead, 1), (1,) * indices.rank) for n in range(depth)
    )
    return [
        checked_indices(node, reshape(column.build(), lead), extent)
        for column, extent in zip(columns, extents, strict=False)
    ]
