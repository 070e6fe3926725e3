"""Threads for LLVM, which works outside the GIL."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from stepwell.runtime.cpu.interrupts import settle
from stepwell.runtime.forks import forks_deferred

T = TypeVar("T")


class Background:
    """Unlike a ThreadPoolExecutor, it takes work after the main thread has returned, which is when
    many servers do all of theirs, and in a process that can start no more threads.
    """

    def __init__(self, threads: int) -> None:
        self._most = threads
        self._threads: list[threading.Thread] = []
        self._futures: list[Future[Any]] = []
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._futures.append(future)
        if len(self._threads) < self._most:
            with contextlib.suppress(RuntimeError):
                (thread := threading.Thread(target=self._work, name="stepwell-llvm")).start()
                self._threads.append(thread)
        if self._threads:
            self._jobs.put((future, job))
        else:
            settle(future, job)
        return future

    def shutdown(self) -> None:
        """Drops the jobs that have not begun, and waits for none that has, so Ctrl-C is prompt."""
        self._jobs.put(None)
        for future in self._futures:
            future.cancel()
        if all(future.done() for future in self._futures):
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            with forks_deferred(is_awaited=True):
                settle(*job)
        self._jobs.put(None)  # for the next thread
