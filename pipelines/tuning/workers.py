"""The child processes that run trials, which are kept from one trial to the next.

Any executor can run `call_in_worker`: the processes are its thread's children, on its machine.
"""

import threading
import time
from typing import Any

from stepwell.pipelines.common.isolation import IDLE_SECONDS, Breakdown, Child

_lock = threading.Lock()
_idle: dict[str, dict[Child, float]] = {}  # with the time of each one's last answer
_busy: dict[str, set[Child]] = {}


def call_in_worker(run: str, pickled_call: bytes) -> Any:
    """The function's result, or a Breakdown. Only the calls of one `run` share workers."""
    worker, is_sound = _take(run), False
    try:
        answer = worker.ask(pickled_call)
        is_sound = not isinstance(answer, Breakdown)
        return answer
    finally:
        with _lock:
            _busy.get(run, set()).discard(worker)
            if is_sound:
                _idle.setdefault(run, {})[worker] = time.monotonic()
        if not is_sound:
            worker.close()


def close_workers(run: str) -> None:
    """Those that this process started."""
    with _lock:
        idle, busy = _idle.pop(run, {}), _busy.pop(run, set())
    for worker in busy:
        worker.kill()  # its thread then closes it
    for worker in idle:
        worker.close()


def _take(run: str) -> Child:
    with _lock:
        may_have_left = time.monotonic() - IDLE_SECONDS / 2
        for waiting in _idle.values():
            for stale in [each for each, answered in waiting.items() if answered < may_have_left]:
                del waiting[stale]
                stale.close()
        worker = _idle[run].popitem()[0] if _idle.get(run) else Child.spawned()
        _busy.setdefault(run, set()).add(worker)
        return worker
