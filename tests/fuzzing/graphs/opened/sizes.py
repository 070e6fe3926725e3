"""The sizes that open dimensions take: those at which an emitter changes its way."""

import math

SIZES = ("drawn", "small", "degenerate", "edge", "long")
"""The kinds of size at which each graph grows. The first is the one that makes the choices."""

# Around vectors, register tiles, Winograd's tiles, and blocks of rows.
_SMALL = range(1, 10)
_EDGES = [n + step for n in (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256) for step in (-1, 0, 1)]
_LONG = [2047, 2048, 2049, 2049, 4097, 511, 513, 1025]  # around the runs in which sums go
_BATCHES = [1, 1, 1, 2, 3, 4, 5]
_MOST_ELEMENTS = {"drawn": 12_000, "long": 36_000}
_USUAL_ELEMENTS = 6_000


def resized(shape, roles, kind, random):
    """`roles` has `.` for each axis that stays as it is."""
    axes = [axis for axis, role in enumerate(roles) if role != "."]
    lengths = [axis for axis in axes if roles[axis] != "b"] or axes
    chosen, shape = random.choice(axes if kind == "degenerate" else lengths), list(shape)
    for axis in axes:
        shape[axis] = _extent(shape[axis], roles[axis], kind, axis == chosen, random)
    others = [axis for axis in axes if axis != chosen or kind == "drawn"]
    while math.prod(shape) > _MOST_ELEMENTS.get(kind, _USUAL_ELEMENTS):
        least = 1 + (kind == "drawn")
        reducible = [a for a in others if shape[a] > least] or [chosen] * (shape[chosen] > least)
        if not reducible:
            break
        axis = max(reducible, key=lambda each: shape[each] * (4 if roles[each] == "b" else 1))
        shape[axis] = max(least, shape[axis] // 2 + random.randrange(2) * (shape[axis] > 4))
    return shape


def _extent(drawn, role, kind, is_chosen, random):
    if kind == "drawn":  # a step would take a 1 to be always 1
        return drawn if drawn > 1 else random.choice([2, 2, 3])
    if kind == "degenerate" and is_chosen:
        return random.choice([0, 1])
    if kind == "long" and is_chosen:
        return random.choice(_LONG if random.random() < 0.3 else _EDGES)
    if kind == "edge" and is_chosen:
        return random.choice(_EDGES[:21])
    return random.choice(_BATCHES if role == "b" else _SMALL if kind != "edge" else _EDGES[:15])


def typical_size(actual, random):
    """Near to one of the sizes that are run, or far from all. None leaves it to the compiler."""
    return random.choice([None, None, max(actual), actual[0], 1, 3, 14, 56, 300, 5000]) or None
