"""Calls a function in a worker process, so that a crash or a hang is an answer like any other.

Any executor can run `call_in_worker`: the processes are its thread's children, on its machine.
"""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from stepwell.pipelines.child_processes import describe_death, describe_error, forbid_core_dumps
from stepwell.runtime.errors import CompilerError, DeviceError, StepwellError

_IDLE_SECONDS = 60  # after which a worker leaves, since nobody tells those of a cluster to
_lock = threading.Lock()
_idle: dict[str, list["_Worker"]] = {}
_busy: dict[str, set["_Worker"]] = {}


@dataclass(frozen=True)
class Breakdown:
    status: Literal["hung", "crashed", "failed"]
    detail: str
    machine: str = field(default_factory=lambda: os.uname().nodename)


def call_in_worker(run: str, pickled_call: bytes) -> Any:
    """The function's result, or a Breakdown. Only the calls of one `run` share workers."""
    worker = _take(run)
    try:
        answer = worker.ask(pickled_call)
    finally:
        with _lock:
            _busy.get(run, set()).discard(worker)
    if isinstance(answer, Breakdown):  # a fault on a GPU spoils the process's context
        worker.close()
        return answer
    with _lock:
        _idle.setdefault(run, []).append(worker)
    if isinstance(answer, StepwellError):
        raise answer
    return answer


def close_workers(run: str) -> None:
    """Those that this process started."""
    with _lock:
        idle, busy = _idle.pop(run, []), _busy.pop(run, set())
    for worker in busy:
        worker.process.kill()  # its thread then closes it
    for worker in idle:
        worker.close()


def _take(run: str) -> "_Worker":
    with _lock:
        for waiting in _idle.values():
            for stale in [each for each in waiting if each.may_have_left]:
                waiting.remove(stale)
                stale.close()
        worker = _idle[run].pop() if _idle.get(run) else _Worker()
        _busy.setdefault(run, set()).add(worker)
        return worker


class _Worker:
    def __init__(self) -> None:
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115  (`close` does)
        self._answered = time.monotonic()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # so that Ctrl-C is not taken for a candidate's crash
        )

    @property
    def may_have_left(self) -> bool:
        return time.monotonic() - self._answered > _IDLE_SECONDS / 2

    def ask(self, pickled_call: bytes) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(pickled_call, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return self._cause_of_death()
        finally:
            self._answered = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._printed, self.process:
            self.process.kill()

    def _cause_of_death(self) -> Breakdown:
        if (status := self.process.wait()) == -signal.SIGALRM:
            return Breakdown("hung", "it ran past the time limit")
        return Breakdown("crashed", describe_death(status, self._printed))


def serve() -> None:
    """The worker's side. What its passes print must not mix with its answers."""
    forbid_core_dumps()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    with open(0, "rb") as calls, open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while select.select([calls], [], [], _IDLE_SECONDS)[0] and calls.peek(1):
            pickle.dump(_answer(pickle.load(calls)), answers)
            answers.flush()


def _answer(pickled_call: bytes) -> Any:
    try:
        return pickle.loads(pickled_call)()
    except Exception as error:
        if isinstance(error, StepwellError) and not isinstance(error, CompilerError | DeviceError):
            return error
        return Breakdown("failed", describe_error(error))
