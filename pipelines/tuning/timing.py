"""Times a candidate in turns with the default, and says whether it wins beyond the noise."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

LEAST_GAIN = 0.01  # code placement alone moves a kernel's time by about this much
_HOPELESS_RATIO = 2  # a candidate that is this much slower is not worth more turns
_CONFIDENCE_SIGMAS = 2.58  # of a one-sided 99.5% bound, since a run gives hundreds of verdicts


@dataclass(frozen=True)
class Duel:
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


def duel(
    default: Callable[[], float], candidate: Callable[[], float], seconds: float, turns: int
) -> Duel:
    """For at least `seconds` and `turns`. Each goes first in every other turn."""
    times, ratios = list[float](), list[float]()
    deadline = time.perf_counter() + seconds
    while len(times) < turns or time.perf_counter() < deadline:
        if len(times) % 2:
            usual, own = default(), candidate()
        else:
            own, usual = candidate(), default()
        times.append(usual)
        ratios.append(own / usual)
        if len(ratios) > 1 and min(ratios) > _HOPELESS_RATIO:
            break
    return Duel(statistics.median(times), tuple(ratios))
