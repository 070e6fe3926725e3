"""Runs a trial on many seeds, in processes that may die or hang, and tallies what came of it.

A trial takes a seed and fails by raising, crashing, or passing a limit on time or memory. Otherwise
it gives what is to be counted: pairs of a row and a column of the report's table, such as
("tuning log", "refused"), or a Counter of such pairs.
"""

import argparse
import functools
import multiprocessing
import resource
import secrets
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from tqdm import tqdm

from stepwell.tools.blaming.isolation import Breakdown, isolated

_LARGEST_BATCH = 100  # seeds to a fork, which is too dear for each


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
            hung = f"it ran for over {limits.seconds} s" if "SIGALRM" in result.what else None
            done.add(Tally(1, failures={remaining[done.trials]: hung or result.what}))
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
    return options


def conduct(trial, arguments, limits=Limits()):
    """Run the campaign that the options ask for, print its report, and give the exit status.

    `trial` must pickle, as a module's function does. Workers are forks, so whatever was imported
    or cached before this call costs them nothing.
    """
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    print(f"--seed {arguments.seed} --count {arguments.count}", flush=True)
    size = min(_LARGEST_BATCH, len(seeds) // (4 * arguments.workers) + 1)
    batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    tally, tqdm.monitor_interval = Tally(), 0  # its thread would be lost in a fork
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("fork")) as pool:
        results = pool.map(functools.partial(run, trial, limits=limits), batches)
        with tqdm(total=len(seeds), disable=None, leave=False) as progress:
            for result in results:
                for seed, what in result.failures.items():
                    progress.write(f"FAILED: --seed {seed} --count 1\n{what}")
                    sys.stdout.flush()
                tally.add(result)
                progress.update(result.trials)
    print(f"{tally.table()}\n{tally.trials} trials, {len(tally.failures)} failed")
    return 1 if tally.failures else 0
