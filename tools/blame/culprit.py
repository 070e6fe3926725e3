"""Names the first part of the compiler after which a case fails."""

import bisect
from dataclasses import dataclass

from stepwell.pipelines.common.isolation import Breakdown
from stepwell.tools.blame.experiments import IMPORTING, RUNNING, Case, InPass, Laboratory


@dataclass(frozen=True)
class Culprit:
    kind: str
    """importer, pass, or emitter: a pass that works on one kernel at a time."""
    name: str


IMPORTER = Culprit("importer", "importer")
_BACK_END = Culprit("emitter", "lowering to machine code")


def find_culprit(
    laboratory: Laboratory, case: Case, failure: Breakdown
) -> tuple[Culprit, str | None]:
    """With the kernel that was being compiled, if the compiler itself broke down."""
    if failure.place not in (IMPORTING, RUNNING):
        failure = laboratory.failure(case, traced=True) or failure
    if isinstance(place := failure.place, InPass):
        return Culprit("emitter" if place.kernel else "pass", place.name), place.kernel
    return IMPORTER if place == IMPORTING else _by_bisection(laboratory, case), None


def _by_bisection(laboratory: Laboratory, case: Case) -> Culprit:
    """IR runs until its lowering begins, so each pass before that can be the last one made."""
    steps = laboratory.steps()
    runnable = sum(not phase.startswith("lower") for phase, _, _ in steps)
    count = bisect.bisect(
        range(runnable + 1), False, key=lambda n: bool(laboratory.failure(case, n))
    )
    if count == 0:
        return IMPORTER
    if count <= runnable:
        phase, name, _ = steps[count - 1]
        return Culprit("emitter" if phase == "schedule" else "pass", name)
    added = [name for _, name, is_built_in in steps[runnable:] if not is_built_in]
    return Culprit("emitter", " or ".join(added)) if added else _BACK_END
