"""Runs an experiment in a process of its own, so that a crash is a result like any other."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, BinaryIO, TypeVar

from stepwell.pipelines.child_processes import (
    LONGEST_WAIT,
    describe_death,
    describe_error,
    forbid_core_dumps,
)
from stepwell.runtime.errors import CompilerError, StepwellError

T = TypeVar("T")
Note = Callable[[Any], None]
"""Tells the parent where the experiment has got to."""


@dataclass(frozen=True)
class Breakdown:
    """The experiment raised an error that no user's input explains, crashed, or hung."""

    what: str
    place: Any
    """The last thing that it noted."""


def isolated(experiment: Callable[[Note], T], timeout: float) -> T | Breakdown:
    """A fork inherits the model and the user's passes. The user's own errors are raised again."""
    context, timeout = multiprocessing.get_context("fork"), min(timeout, LONGEST_WAIT)
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryFile() as printed, reader:
        child = context.Process(target=_run, args=(experiment, writer, printed), daemon=True)
        child.start()
        writer.close()
        try:
            kind, content, place = _listen(reader, time.monotonic() + timeout)
            child.join(timeout if kind == "lost" else 0)
            status = child.exitcode
        finally:
            child.kill()
            child.join()
        if kind == "refused":
            raise content
        if kind == "done":
            result: T = content
            return result
        what = {"raised": content, "hung": f"no answer came in {timeout:g} s"}.get(kind)
        return Breakdown(what or describe_death(status or 0, printed), place)


def _listen(reader: Connection, deadline: float) -> tuple[str, Any, Any]:
    place = None
    while reader.poll(max(0, deadline - time.monotonic())):
        try:
            kind, content = reader.recv()
        except EOFError:
            return "lost", None, place
        if kind != "note":
            return kind, content, place
        place = content
    return "hung", None, place


def _run(experiment: Callable[[Note], object], writer: Connection, printed: BinaryIO) -> None:
    faulthandler.disable()
    forbid_core_dumps()
    for descriptor in 1, 2:  # what a pass prints would spoil the report, many times over
        os.dup2(printed.fileno(), descriptor)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    try:
        writer.send(("done", experiment(lambda place: writer.send(("note", place)))))
    except Exception as error:
        is_users = isinstance(error, StepwellError) and not isinstance(error, CompilerError)
        writer.send(("refused", error) if is_users else ("raised", describe_error(error)))
