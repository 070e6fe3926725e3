"""A stable partial sort along the last axis, as reductions, gathers and scatters.

A short row is sorted by counting, for each element, those that precede it. A long one is cut into
short runs, which are then merged in pairs. Where few places are wanted, most of a long row is
first ruled out in one pass. Merging takes more kernels as a row grows, so a long row of open length
has a radix sort instead.
"""

import math
from collections.abc import Callable

import numpy as np
from mlir import ir

from stepwell.dialects.algorithms.prefix import running_total
from stepwell.dialects.algorithms.scatter import Scatter
from stepwell.dialects.builtin import INT32, INT64
from stepwell.dialects.extents import Extent, if_negative, is_open, least, most, provably
from stepwell.dialects.ir import control
from stepwell.dialects.ir.affine import Affine, ceil_div
from stepwell.dialects.ir.casts import cast
from stepwell.dialects.ir.formats import working_dtype
from stepwell.dialects.ir.subscripts import clamped, last_where
from stepwell.dialects.ir.tensor import Concat, Pad, Slice, Tensor, empty, filled, reshape
from stepwell.dialects.linalg import Point, Reduction, compute, reduce
from stepwell.dialects.scalar import Const, Expr, Index, at_least, at_most, bitcast, compare, select

LONGEST_ROW = 1 << 30  # positions are int32, and a row is filled out to at most twice its length

_LONGEST_COUNTED = 256  # counting is quadratic, but it is all vectors and needs no gathers
_RUN = 64
_SMALLEST_GROUP = 3
_LARGEST_OPEN_GROUP = 32
_DIGIT_BITS = 8
_DIGITS = _BLOCK = 1 << _DIGIT_BITS  # so that the blocks' histograms are as large as the row


def sorted_positions(source: Tensor, count: int | None = None, descending: bool = False) -> Tensor:
    """Where the first `count` elements in sorted order are, as int64. By default, all of them.

    Equal elements keep their order. NaN is larger than any number, and -0.0 equals 0.0.
    """
    *batch, length = source.shape
    shape = (*batch, length if count is None else count)
    if 0 in shape:
        return empty(shape, INT64)
    rows = reshape(source, (math.prod(batch), length))
    keys = compute(rows.shape, lambda at: ~_key(rows[at]) if descending else _key(rows[at]))
    first = _first(keys, shape[-1])
    return reshape(compute(first.shape, lambda at: cast(first[at], INT64)), shape)


def _key(x: Expr) -> Expr:
    """An int32 or an int64 that orders as `x` does."""
    x = cast(x, working_dtype(x.dtype))
    if x.dtype.itemsize < 4:
        return cast(x, INT32)
    bits = bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
    if x.dtype.kind != "f":
        return bits if x.dtype.kind == "i" else bits ^ np.iinfo(bits.dtype).min
    largest = np.iinfo(bits.dtype).max
    return select(compare("ne", x, x), largest, select(bits < 0, -(bits & largest), bits))


def _first(keys: Tensor, count: int) -> Tensor:
    """The positions of the `count` least keys of each row, in order."""
    length = keys.shape[1]
    if is_open(length, count):
        if count == length or provably(length <= _LONGEST_COUNTED):
            return _first_of_all(keys, count)
        size = least(_LARGEST_OPEN_GROUP, most(1, length // most(1, count * _SMALLEST_GROUP**2)))
        return _first_of_best_groups(keys, count, size, _first_of_all)
    if length > _RUN and length >= count * _SMALLEST_GROUP**2:
        return _first_of_best_groups(keys, count, math.isqrt(length // count), _first)
    if length <= _LONGEST_COUNTED:
        return _first_by_counting(keys, count)
    return _first_by_merging(keys, count)


def _first_of_all(keys: Tensor, count: Extent) -> Tensor:
    """Each method is given either all the rows or none, by their length in the call at hand."""
    rows, length = keys.shape
    if not is_open(length, count):
        return _first(keys, count)
    short = if_negative(_LONGEST_COUNTED - length, 0, rows)
    counted = Slice(keys, (0, 0), (short, length), (1, 1)).build()
    others = Slice(keys, (0, 0), (rows - short, length), (1, 1)).build()
    return Concat((_first_by_counting(counted, count), _first_by_digits(others, count)), 0).build()


def _first_by_counting(keys: Tensor, count: int) -> Tensor:
    rows, length = keys.shape

    def precedes(at: Point, other: Point) -> Expr:
        theirs, own = keys[at[0], *other], keys[at]
        is_earlier = _position(other[0]) < _position(at[1])
        return cast((theirs < own) | (compare("eq", theirs, own) & is_earlier), INT32)

    places = reduce("add", keys.shape, [length], precedes)

    def holder(at: Point, other: Point) -> Expr:
        found = compare("eq", places[at[0], *other], _position(at[1]))
        return select(found, _position(other[0]), 0)

    return reduce("max", (rows, count), [length], holder)


def _first_of_best_groups(
    keys: Tensor, count: Extent, size: Extent, first: Callable[[Tensor, Extent], Tensor]
) -> Tensor:
    """The `count` least keys all lie in the `count` groups whose own least keys come first."""
    rows, length = keys.shape
    groups = _in_parts(keys, ceil_div(length, size), size)
    minima = reduce("min", groups.shape[:2], [size], lambda at, n: groups[*at, *n])
    best = first(minima, count)
    # In their original order, so that ties among their elements are broken as before.
    order = first(best, count)
    chosen = compute(best.shape, lambda at: best[at[0], order[at]])
    kept = compute((rows, count, size), lambda at: groups[at[0], chosen[at[:2]], at[2]])
    winners = first(reshape(kept, (rows, count * size)), count)

    def position(at: Point) -> Expr:
        group = winners[at] / size
        return chosen[at[0], group] * size + (winners[at] - group * size)

    return compute(winners.shape, position)


def _first_by_merging(keys: Tensor, count: int) -> Tensor:
    rows, length = keys.shape
    runs = 1 << (ceil_div(length, _RUN) - 1).bit_length()
    size = ceil_div(length, runs)
    parts, kept = _in_parts(keys, runs, size), min(size, count)
    local = _first_by_counting(reshape(parts, (rows * runs, size)), kept)
    local = reshape(local, (rows, runs, kept))
    order = compute(local.shape, lambda at: local[at] + _position(at[1] * size))
    while order.shape[1] > 1:
        order = _merge_pairs(reshape(parts, (rows, runs * size)), order, count)
    return reshape(order, (rows, count))


def _merge_pairs(keys: Tensor, order: Tensor, count: int) -> Tensor:
    """Each place of a merged run finds how many of the places before it the left run fills."""
    rows, runs, size = order.shape

    def element(at: Point) -> Expr:
        row, pair, place = at[0], at[1], Index(at[2])

        def entry(side: int, number: Expr) -> Expr:
            return order[row, pair * 2 + side, clamped(number, size)]

        def goes_first(left: Expr, right: Expr) -> Expr:
            return keys[row, entry(0, left)] <= keys[row, entry(1, right)]

        low, high = at_least(place - size, 0), at_most(place, size)
        left = last_where(lambda n: goes_first(n - 1, place - n), low, high, size)
        right = place - left
        from_left = (right >= size) | ((left < size) & goes_first(left, right))
        return select(from_left, entry(0, left), entry(1, right))

    return compute((rows, runs // 2, min(2 * size, count)), element)


def _first_by_digits(keys: Tensor, count: Extent) -> Tensor:
    """A stable pass for each digit, from the lowest."""
    rows, length = keys.shape
    if keys.is_empty:
        return empty((rows, count), INT32)
    blocks, lowest = ceil_div(length, _BLOCK), np.iinfo(keys.dtype).min
    signed = _in_parts(keys, blocks, _BLOCK)
    rest = compute(signed.shape, lambda at: signed[at] ^ lowest)
    order = compute(rest.shape, lambda at: _position(at[1] * _BLOCK + at[2]))
    passes = control.for_op(keys.dtype.itemsize * 8 // _DIGIT_BITS, [rest.value, order.value])
    body = passes.regions[0].blocks.append(ir.IndexType.get(), *passes.results.types)
    with ir.InsertionPoint(body):
        _, *states = body.arguments
        control.close(body, [each.value for each in _by_lowest_digit(*map(Tensor.of, states))])
    order = Tensor.of(passes.results[1])
    return Slice(reshape(order, (rows, blocks * _BLOCK)), (0, 0), (rows, count), (1, 1)).build()


def _by_lowest_digit(keys: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The other digits, and `order`, in the order of the lowest."""
    rows, blocks, _ = keys.shape

    def digit(*at: Affine) -> Expr:
        return cast(keys[at], INT32) & (_DIGITS - 1)

    def precedes(at: Point, other: Point) -> Expr:
        is_same = compare("eq", digit(*at[:2], *other), digit(*at))
        return cast(is_same & (_position(other[0]) < _position(at[2])), INT32)

    def bin_of(at: Point) -> Expr:
        return Index(at[0] * blocks * _DIGITS + at[1]) + cast(digit(*at), INT64) * blocks

    in_block = reshape(reduce("add", keys.shape, [_BLOCK], precedes), [keys.size])
    bins = reshape(compute(keys.shape, bin_of), [keys.size])
    zeros, ones = (filled([keys.size], Const(n, INT32)) for n in (0, 1))
    histogram = reshape(Scatter(zeros, bins, ones, "arith.addi").build(), (rows, blocks * _DIGITS))
    starts = reshape(running_total("add", histogram, 1, exclusive=True), [keys.size])
    local = compute([keys.size], lambda at: starts[bins[at]] + in_block[at])
    local = reshape(local, histogram.shape)
    places = compute(
        local.shape, lambda at: Index(at[0] * blocks * _BLOCK) + cast(local[at], INT64)
    )

    def moved(tensor: Tensor) -> Tensor:
        flat = reshape(tensor, [keys.size])
        return reshape(Scatter(flat, reshape(places, flat.shape), flat, None).build(), keys.shape)

    return moved(compute(keys.shape, lambda at: keys[at] >> _DIGIT_BITS)), moved(order)


def _in_parts(keys: Tensor, parts: int, size: int) -> Tensor:
    """Each row cut up. It is filled out with the largest key, which a stable sort leaves last."""
    rows, length = keys.shape
    largest = Reduction.of("min", keys.dtype).identity
    padded = Pad(keys, (0, 0), (0, parts * size - length), largest).build()
    return reshape(padded, (rows, parts, size))


def _position(index: Affine) -> Expr:
    return cast(Index(index), INT32)
