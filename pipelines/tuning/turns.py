"""Times a candidate in turns with the default, and says whether it wins beyond the noise."""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from stepwell.runtime.process.timing import repeated

LEAST_GAIN = 0.01  # code placement alone moves a kernel's time by about this much
_HOPELESS_RATIO = 2  # a candidate that is this much slower is not worth more turns
_CONFIDENCE_SIGMAS = 2.58  # of a one-sided 99.5% bound, since a run gives hundreds of verdicts


@dataclass(frozen=True)
class PairedTimes:
    default_seconds: float
    ratios: tuple[float, ...]
    """The candidate's time over the default's, in each turn. Slow drifts cancel in these."""

    @property
    def seconds(self) -> float:
        return self.default_seconds * statistics.median(self.ratios)

    @property
    def is_won(self) -> bool:
        """By the sign test's upper bound on the median ratio, which outliers cannot sway."""
        count = len(self.ratios)
        rank = math.ceil((count + _CONFIDENCE_SIGMAS * math.sqrt(count)) / 2)
        return rank < count and sorted(self.ratios)[rank] < 1 - LEAST_GAIN


def time_in_turns(
    default: Callable[[], float], candidate: Callable[[], float], seconds: float, turns: int
) -> PairedTimes:
    """For at least `seconds` and `turns`. Each goes first in every other turn."""
    default_is_first = itertools.cycle([False, True])

    def turn() -> tuple[float, float]:
        return (
            (default(), candidate()) if next(default_is_first) else (candidate(), default())[::-1]
        )

    times, ratios = list[float](), list[float]()
    for usual, own in repeated(turn, seconds, turns):
        times.append(usual)
        ratios.append(own / usual)
        if len(ratios) > 1 and min(ratios) > _HOPELESS_RATIO:
            break
    return PairedTimes(statistics.median(times), tuple(ratios))
