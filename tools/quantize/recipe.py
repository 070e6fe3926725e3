"""The choices that a user makes about a quantisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from stepwell.runtime.errors import UsageError

METHODS = ("minmax", "percentile", "entropy")
DEFAULT_PERCENTILE = 99.999


@dataclass(frozen=True)
class Recipe:
    method: str = "percentile"
    percentile: float | None = None
    keep_float: Sequence[str] = ()
    keep_worst: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UsageError(f"there is no method {self.method!r}. Use {', '.join(METHODS)}.")
        if self.percentile is not None and self.method != "percentile":
            raise UsageError(f"the method {self.method} takes no percentile. Leave one out.")
        if not isinstance(self.share, Real) or not 50 < self.share <= 100:
            raise UsageError(
                f"the percentile must be above 50 and at most 100, such as {DEFAULT_PERCENTILE}, "
                f"not {self.percentile!r}."
            )
        if not isinstance(self.keep_worst, Integral) or self.keep_worst < 0:
            raise UsageError(f"keep_worst must be a number of layers, not {self.keep_worst!r}.")

    @property
    def share(self) -> float:
        return DEFAULT_PERCENTILE if self.percentile is None else self.percentile
