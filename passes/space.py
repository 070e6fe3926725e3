"""A search space: every legal choice of a schedule or an algorithm, as a series of picks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

Value: TypeAlias = int | str | tuple[int, ...]
Point: TypeAlias = dict[str, Value]
"""What was picked for each knob. It is plain data, and what a tuning record holds."""
Features: TypeAlias = dict[str, float]
T = TypeVar("T")
V = TypeVar("V", bound=Value)


class Pick(Protocol):
    def __call__(self, knob: str, options: Sequence[V], usual: V) -> V:
        """One of `options`. `usual` is what the default would pick, given the picks so far."""


Decide: TypeAlias = Callable[[str, Sequence[Value], Value], Value]


class Space(ABC, Generic[T]):
    """Earlier picks narrow the options of later ones, so whatever is drawn is legal."""

    @abstractmethod
    def draw(self, pick: Pick) -> T: ...

    def features(self, choice: T) -> Features:
        """What bears on its speed, for the cost model, beyond the picks themselves."""
        return {}

    def traced(self, decide: Decide) -> tuple[T, Point]:
        """Each decision is replaced by the nearest option, so no outside value gets through."""
        point: Point = {}

        def pick(knob: str, options: Sequence[Any], usual: Any) -> Any:
            point[knob] = nearest(options, decide(knob, options, nearest(options, usual)))
            return point[knob]

        return self.draw(pick), point

    def near(self, point: Mapping[str, Value]) -> tuple[T, Point]:
        """The legal choice that is most like `point`. That of no picks is the default."""
        return self.traced(lambda knob, _, usual: point.get(knob, usual))

    def free_knobs(self, point: Mapping[str, Value]) -> list[str]:
        """Those that have another option at `point`."""
        counts: dict[str, int] = {}

        def decide(knob: str, options: Sequence[Value], usual: Value) -> Value:
            counts[knob] = len(options)
            return point.get(knob, usual)

        self.traced(decide)
        return [knob for knob, count in counts.items() if count > 1]

    def checked(self, point: Mapping[str, Value]) -> T | None:
        """None unless `point` is legal as it stands."""
        choice, legal = self.near(point)
        return choice if legal == point else None


def within(part: int, pick: Pick) -> Pick:
    """For the knobs of one of a schedule's parts, which `point_of` names by its number."""
    return lambda knob, options, usual: pick(f"{part}.{knob}", options, usual)


def nearest(options: Sequence[Value], wanted: Value) -> Value:
    if wanted in options:
        return options[options.index(wanted)]
    return min(options, key=lambda option: distance(option, wanted))


def distance(first: Value, second: Value) -> float:
    """Numbers differ by their ratio, and tuples by the members that they do not share."""
    if isinstance(first, int) and isinstance(second, int):
        return abs(math.log(max(first, 0) + 1) - math.log(max(second, 0) + 1))
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(set(first) ^ set(second))
    return float(first != second)


def point_of(fields: Mapping[str, Any]) -> Point:
    """From a schedule's attribute or from JSON: nested fields are lifted, and lists are tuples."""
    point: Point = {}
    for name, value in fields.items():
        if isinstance(value, Mapping):
            point |= point_of(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Mapping):
            for number, part in enumerate(map(point_of, value)):
                point |= {f"{number}.{knob}": picked for knob, picked in part.items()}
        else:
            point[name] = tuple(value) if isinstance(value, list) else value
    return point


def even_shares(count: int) -> list[int]:
    """Each size of block that cuts `count` into some number of blocks with the least left over."""
    root = min(count, math.isqrt(count) + 1)
    return sorted({-(-count // n) for n in range(1, root + 1)} | {*range(1, root + 1)})
