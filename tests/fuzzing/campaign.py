"""Runs a trial on many seeds, in processes that may die or hang, and tallies what came of it.

A trial takes a seed and fails by raising, crashing, or passing a limit on time or memory. Otherwise
it gives what is to be counted: pairs of a row and a column of the report's table, such as
("tuning log", "refused"), or a Counter of such pairs.
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import resource
import secrets
import signal
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from tqdm import tqdm

from stepwell.pipelines.common.isolation import Breakdown, isolated

_LARGEST_BATCH = 100  # seeds to a fork, which is too dear for each
_inherited = {}  # what workers get by the fork, since a trial need not pickle


@dataclass(frozen=True)
class Limits:
    """For one trial. The memory is what its process may hold, mapped or touched."""

    seconds: int = 60
    memory: int = 4 << 30


@dataclass
class Tally:
    trials: int = 0
    counts: Counter = field(default_factory=Counter)
    failures: dict = field(default_factory=dict)
    """What went wrong, by seed."""

    def add(self, other):
        self.trials += other.trials
        self.counts.update(other.counts)
        self.failures |= other.failures

    def summary(self):
        return f"{self.trials} trials, {len(self.failures)} failed"

    def table(self):
        rows = sorted({row for row, _ in self.counts})
        columns = sorted({column for _, column in self.counts})
        lines = [["", *columns]]
        lines += [[row, *(str(self.counts[row, each]) for each in columns)] for row in rows]
        first, *widths = (max(map(len, cells)) for cells in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([row.ljust(first), *map(str.rjust, cells, widths)]) for row, *cells in lines
        )


def run(trial, seeds, limits=Limits()):
    """The tally of `seeds`, tried in a fork, and in a new one after each death."""
    tally, seeds = Tally(), list(seeds)
    while remaining := seeds[tally.trials :]:
        work = functools.partial(_try_each, trial, remaining, limits)
        result = isolated(work, timeout=limits.seconds * (len(remaining) + 1))
        if isinstance(result, Breakdown):
            done = result.place or Tally()
            hung = f"it ran for over {limits.seconds} s" if result.status == "hung" else None
            done.add(Tally(1, failures={remaining[done.trials]: hung or result.detail}))
            result = done
        tally.add(result)
    return tally


def _try_each(trial, seeds, limits, note):
    resource.setrlimit(resource.RLIMIT_DATA, (limits.memory, limits.memory))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends native code too
    tally = Tally()
    for seed in seeds:
        signal.alarm(limits.seconds)
        try:
            tally.add(Tally(1, Counter(trial(seed))))
        except Exception:
            tally.add(Tally(1, failures={seed: traceback.format_exc(limit=-6)}))
        note(tally)
    signal.alarm(0)
    return tally


def parser(description, count):
    """The options of every campaign. A campaign may add its own."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--count", type=int, default=count, help="default: %(default)s")
    options.add_argument(
        "--seed", type=int, default=secrets.randbits(40), help="the first seed; default: fresh"
    )
    options.add_argument("--workers", type=int, default=1, help="default: %(default)s")
    options.add_argument("--minutes", type=float, default=math.inf, help="stop after so long")
    return options


def conduct(trial, arguments, limits=Limits(), examine=None):
    """Run the campaign that the options ask for, print its report, and give the exit status.

    Workers are forks, so whatever was imported or cached before this call costs them nothing.
    `examine` takes a seed that failed, and gives more to print about it.
    """
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    print(f"--seed {arguments.seed} --count {arguments.count}", flush=True)
    tally, started, tqdm.monitor_interval = Tally(), time.monotonic(), 0  # no thread before a fork
    results = _tallies_of_batches(
        functools.partial(run, trial, limits=limits), seeds, arguments.workers
    )
    with tqdm(total=len(seeds), disable=None, leave=False) as bar, contextlib.closing(results):
        for result in results:
            for seed, what in result.failures.items():
                bar.write(f"FAILED: --seed {seed} --count 1\n{what}")
                if examine:
                    bar.write(examine(seed))
            sys.stdout.flush()
            tally.add(result)
            bar.update(result.trials)
            seconds = time.monotonic() - started
            if bar.disable:
                print(f"{tally.summary()}, {seconds:.0f} s", file=sys.stderr)
            if seconds > 60 * arguments.minutes:
                break
    print(f"{tally.table()}\n{tally.summary()}")
    return 1 if tally.failures else 0


def _tallies_of_batches(run_batch, seeds, workers):
    """Closing it cancels the batches that have not begun."""
    size = min(_LARGEST_BATCH, len(seeds) // (4 * workers) + 1)
    batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    _inherited["run"] = run_batch
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(_run_inherited, batches)


def _run_inherited(seeds):
    return _inherited["run"](seeds)
