"""Compare a commit with another, or with the working tree: the code they make, or its speed.

    python benchmarks/compare_commits.py code OLD [--new NEW] [--target T] [--stage S] MODEL.onnx...
    python benchmarks/compare_commits.py speed OLD [--new NEW] [--threads N] MODEL.onnx...

`code` shows that a refactoring changed nothing but names, and exits with 1 if it did. `speed` runs
the two in turns on the inputs in MODEL.npz.
"""

import argparse
import contextlib
import difflib
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TURNS, SHOWN_LINES = 20, 40
# These run in either commit, and so use only the public interface.
EMIT = "import sys, stepwell; print(stepwell.emit(*sys.argv[1:], threads=2))"
TIME = """
import statistics, sys, time, numpy, stepwell
model = stepwell.compile(sys.argv[1], threads=int(sys.argv[3]))
feeds = dict(numpy.load(sys.argv[2]))
out = model.run(feeds)
for _ in sys.stdin:
    times, deadline = [], time.perf_counter() + 0.1
    while (started := time.perf_counter()) < deadline:
        model.run(feeds, out)
        times.append(time.perf_counter() - started)
    time.sleep(0.02)  # for the pool's threads to stop spinning
    print(statistics.median(times), flush=True)
"""


@contextlib.contextmanager
def checked_out(commit: str | None) -> Iterator[Path]:
    if commit is None:
        yield ROOT
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def python(tree: Path, script: str, *arguments: object) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def without_names(text: str) -> list[str]:
    """Kernels and tables are named by hashes, which become numbers in order of appearance."""
    numbers: dict[str, int] = {}
    hashes = r"(?<=_)[0-9a-f]{12}(?![0-9a-f])"
    return re.sub(hashes, lambda m: str(numbers.setdefault(m[0], len(numbers))), text).splitlines()


def has_same_code(trees: list[Path], model: Path, stage: str, target: str) -> bool:
    processes = [python(tree, EMIT, model, stage, target) for tree in trees]
    old, new = (without_names(each.communicate()[0]) for each in processes)
    if any(each.returncode for each in processes):
        raise SystemExit(f"{model.stem} did not compile")
    print(
        f"{model.stem}: {'the same' if old == new else 'DIFFERENT'}, {len(new)} lines", flush=True
    )
    start = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(old))
    around = (lines[max(0, start - 3) : start + SHOWN_LINES] for lines in (old, new))
    for line in itertools.islice(difflib.unified_diff(*around, lineterm=""), 2, SHOWN_LINES):
        print(f"  {line[:200]}")
    return old == new


def turn(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def timed_turns(trees: list[Path], model: Path, threads: int) -> list[list[float]]:
    with contextlib.ExitStack() as stack:
        arguments = model, model.with_suffix(".npz"), threads
        processes = [stack.enter_context(python(tree, TIME, *arguments)) for tree in trees]
        return [list(map(turn, processes)) for _ in range(1 + TURNS)][1:]


def print_speed(trees: list[Path], model: Path, threads: int, rounds: int) -> None:
    """Each round has new processes, since where the weights fall in memory moves the time."""
    turns = [each for _ in range(rounds) for each in timed_turns(trees, model, threads)]
    old, new = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    ratio = statistics.median(after / before for before, after in turns)
    print(f"{model.stem}: {old:.3f} ms, then {new:.3f} ms, {ratio - 1:+.1%}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["code", "speed"])
    parser.add_argument("old", help="a commit")
    parser.add_argument("models", nargs="+", type=lambda text: Path(text).resolve())
    parser.add_argument("--new", help="a commit (default: the working tree)")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--stage", default="llvm")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with checked_out(options.old) as old, checked_out(options.new) as new:
        if options.what == "code":
            same = [
                has_same_code([old, new], m, options.stage, options.target) for m in options.models
            ]
            return int(not all(same))
        for model in options.models:
            print_speed([old, new], model, options.threads, options.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
