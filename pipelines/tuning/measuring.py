"""Hands trials to an executor, and turns what comes back into records."""

import contextlib
import datetime
import functools
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

from stepwell.passes.space import Point
from stepwell.pipelines.backends.registry import AnyBackend
from stepwell.pipelines.common.isolation import Breakdown
from stepwell.pipelines.records.log import Record
from stepwell.pipelines.tuning.extras import require
from stepwell.pipelines.tuning.tasks import Task
from stepwell.pipelines.tuning.trials import Conditions, Outcome, Site, Trial, run_trial
from stepwell.pipelines.tuning.workers import call_in_worker, close_workers
from stepwell.runtime.errors import UsageError
from stepwell.runtime.process.cores import available_threads
from stepwell.runtime.process.exits import stop_if_exiting

# Compiling takes about three times as long as timing, and only one worker times at once.
_MOST_LOCAL_WORKERS = 4
_CONNECTING_SECONDS = 10


@dataclass(frozen=True)
class Request:
    task: Task
    choice: Point | None
    """None asks for the time of the default."""
    is_confirming: bool = False


class Measurer:
    def __init__(self, executor: Executor, width: int) -> None:
        self._executor, self.run = executor, uuid.uuid4().hex
        self.width = width
        """How many trials the executor runs at once."""

    def describe(self, site: Site) -> AnyBackend:
        answer = self._submit(site.backend).result()
        if isinstance(answer, Breakdown):
            raise UsageError(f"cannot measure on {answer.machine}: {answer.detail}")
        backend: AnyBackend = answer
        return backend

    def measure(
        self, requests: Sequence[Request], conditions: Conditions, deadline: float | None = None
    ) -> Iterator[tuple[Request, Record]]:
        """As they finish. Those that have not begun by the deadline are dropped."""
        futures = {self._submit(_call(each, conditions)): each for each in requests}
        try:
            for future in as_completed(futures):
                if not future.cancelled():
                    yield futures[future], _record(futures[future], future.result())
                if deadline is not None and time.monotonic() > deadline:
                    _cancel(futures)
        finally:
            _cancel(futures)

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        """cloudpickle also carries the passes that a script defines."""
        stop_if_exiting()
        return self._executor.submit(call_in_worker, self.run, require("cloudpickle").dumps(call))


@contextlib.contextmanager
def opened_measurer(executor: Executor | str | None, workers: int | None) -> Iterator[Measurer]:
    """Over the caller's executor, the Dask cluster at an address, or else local processes."""
    with contextlib.ExitStack() as cleanup:
        width = min(available_threads(), _MOST_LOCAL_WORKERS)
        if isinstance(executor, str):
            client = cleanup.enter_context(_connected(executor))
            # Not pure: measuring the same thing again must really measure it again.
            executor, width = client.get_executor(pure=False), sum(client.nthreads().values())
            if not width:
                raise UsageError("the cluster has no workers. Start some with `dask worker`.")
        elif executor is None:
            executor = cleanup.enter_context(ThreadPoolExecutor(workers or width, "stepwell-tune"))
        measurer = Measurer(executor, workers or width)
        cleanup.callback(close_workers, measurer.run)
        yield measurer


def _connected(address: str) -> Any:
    distributed = require("distributed", extra="cluster")
    try:
        return distributed.Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot reach a Dask scheduler at {address!r} ({error}). Check its address."
        ) from None


def _call(request: Request, conditions: Conditions) -> Callable[[], Outcome]:
    task, point = request.task, request.choice
    choice = task.space.near(point)[0] if task.space and point is not None else None
    trial = Trial(task.sample, task.pipeline, conditions, choice, request.is_confirming)
    return functools.partial(run_trial, trial)


def _record(request: Request, answer: Outcome | Breakdown) -> Record:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    if isinstance(answer, Breakdown):
        answer = Outcome(answer.status, detail=answer.detail, machine=answer.machine)
    return Record(request.task.name, request.choice or {}, time=now, **vars(answer))


def _cancel(futures: dict[Future[Any], Request]) -> None:
    for future in futures:
        future.cancel()
