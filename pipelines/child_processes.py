"""What `blame` and the tuner share: both run code that may crash in a process of its own."""

import os
import resource
import signal
from typing import IO

LONGEST_WAIT = 2_000_000.0  # seconds; poll(2) counts milliseconds in an int32
_LAST_BYTES = 400
_LONGEST_MESSAGE = 1000


def forbid_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def describe_error(error: Exception) -> str:
    return str(error).strip()[:_LONGEST_MESSAGE] or repr(error)


def describe_death(status: int, printed: IO[bytes]) -> str:
    """From a process's exit status, and the last line that it printed."""
    printed.seek(max(0, printed.seek(0, os.SEEK_END) - _LAST_BYTES))
    last_words = printed.read().decode(errors="replace").strip().splitlines()[-1:]
    how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with {status}"
    return ": ".join([f"the process {how}", *last_words])


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
