"""Grows one graph at several sizes at once, by making the same choices at each.

Steps know nothing of this. Whatever then differs between the sizes is open: the shape of an input,
or a constant, which the model must compute or be fed. A size at which a step gives other nodes, or
none, is *lost*. It is still run, but no reference judges it.
"""

import contextlib
import random
import sys
from collections import defaultdict, deque

import onnx

from fuzzing.graphs import growth
from fuzzing.graphs.growth import Growth
from fuzzing.graphs.opened.sizes import SIZES, resized
from fuzzing.graphs.values import UnfitError, Value, require

_FEWEST_SIZES = 3
_ODDS_OF_OPEN = {"b": 0.6, "l": 0.8, "c": 0.1, ".": 0}
# A step's own arithmetic may fail on a choice that was made for another size.
_MISFITS = UnfitError, ValueError, IndexError, ZeroDivisionError


class Lockstep:
    def __init__(self, draw, opset, seed, flavours):
        self.leader = _Leader(draw, opset, seed, flavours)
        self.growths = [self.leader, *(_Follower(k, opset, seed, flavours) for k in SIZES[1:])]
        self.judged = list(self.growths)

    def take(self, step):
        """At all sizes that allow it. It is taken back if those are too few."""
        leader, self.leader.tape = self.leader, []
        start, kept, marks = len(leader.nodes), [leader], [g.mark() for g in self.judged]
        try:
            step(leader)
            for number, each in enumerate(self.judged[1:], 2):
                kept += [each] * each.follows(step, leader, start)
                require(len(kept) + len(self.judged) - number >= _FEWEST_SIZES)
            self.judged = kept
        except UnfitError:
            for each, mark in zip(self.judged, marks, strict=True):
                each.go_back(mark)


class _Sized(Growth):
    meets_tensor_cores = False
    kind = SIZES[0]

    def opened(self, shape, roles):
        seed = self.integer(0, 9999)
        shared = random.Random(seed)
        drawn = [role if shared.random() < _ODDS_OF_OPEN[role] else "." for role in roles]
        if set(drawn) <= {"."}:
            drawn = roles.replace("c", ".")
        if set(drawn) <= {"."}:
            return shape
        return resized(shape, drawn, self.kind, random.Random(f"{seed} {self.kind}"))

    def varied(self, options):
        """The first at the drawn size, and any at the others."""
        own = random.Random(f"{self.integer(0, 99)} {self.kind}")
        return options[0] if self.kind == SIZES[0] else own.choice(options)

    def pick(self, options):
        """Options that depend on the size, such as a shape, are matched by their position."""
        position = self.integer(0, len(options) - 1)
        count, option = self.agreed((len(options), options[position % len(options)]), "pick")
        if isinstance(option, Value):
            return self._namesake(option)
        return options[position] if count == len(options) else option

    def reused(self, values):
        drawn = values[Growth.integer(self, 0, len(values) - 1)] if self.draw and values else None
        option = self.agreed(drawn if drawn and Growth.integer(self, 0, 1) else None, "reused")
        return option and self._namesake(option)

    def name(self, prefix):
        return self.agreed(super().name(prefix), f"name {prefix}")

    def _namesake(self, value):
        own = (*self.in_scope, *self.weights, *self.inputs, *self.computed)
        require(found := [each for each in own if each.name == value.name])
        return found[0]


class _Leader(_Sized):
    def __init__(self, *settings):
        super().__init__(*settings)
        self.tape = []
        """Each choice of the latest step, and the place in the code that asked for it."""

    def integer(self, least, most):
        return self.agreed(super().integer(least, most), "integer")

    def agreed(self, value, label=None):
        self.tape.append((_site(label), value))
        return value

    @contextlib.contextmanager
    def tentatively(self):
        was_kept = self.agreed([], "kept")
        length = len(self.tape)
        with super().tentatively():
            yield
            was_kept.append(True)
        if not was_kept:
            del self.tape[length:]


class _Follower(_Sized):
    def __init__(self, kind, *settings):
        super().__init__(None, *settings)
        self.kind, self._choices, self._skips = kind, {}, False

    def follows(self, step, leader, start):
        """Whether it gets the same nodes as the leader did. If not, it is as it was."""
        self._choices = defaultdict(deque)
        for site, value in leader.tape:
            self._choices[site].append(value)
        with super().tentatively():
            try:
                step(self)
            except _MISFITS as error:
                raise UnfitError from error
            require(_outline(self, start) == _outline(leader, start))
            return True
        return False

    def integer(self, least, most):
        return self.agreed(least, "integer")

    def agreed(self, value, label=None):
        require(not self._skips)
        waiting = self._choices[_site(label)]
        return waiting.popleft() if waiting else value

    @contextlib.contextmanager
    def tentatively(self):
        """What the leader took back ends at its first choice."""
        self._skips = not self.agreed(True, "kept")
        try:
            with super().tentatively() if self._skips else contextlib.nullcontext():
                yield
        finally:
            self._skips = False


def _site(label):
    """Choices are matched by where a step asks for them, since it may ask for more at one size."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename in (__file__, growth.__file__, contextlib.__file__):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti, label


def _outline(g, start):
    values = [(v.name, v.dtype, v.rank) for v in (*g.inputs, *g.weights, *g.computed)]
    return values, [with_open_bodies(node).SerializeToString() for node in g.nodes[start:]]


def with_open_bodies(node):
    """The inputs and outputs of its bodies keep only their ranks."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for body in (attribute.g for attribute in copy.attribute if attribute.HasField("g")):
        for info in (*body.input, *body.output):
            for extent in info.type.tensor_type.shape.dim:
                extent.Clear()
        for inner in body.node:
            inner.CopyFrom(with_open_bodies(inner))
    return copy
