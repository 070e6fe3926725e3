"""Time a model with open shapes: its first call, a new length, and a length that it has met.

Each MODEL.onnx needs its inputs beside it as MODEL.npz. The longest last axis among them is taken
for a sequence, and is cut to other lengths; an input that holds just that length follows it. The
disk cache starts empty, and outputs are compared with ONNX Runtime's.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from engines import loader, read_feeds

import stepwell

Feeds = dict[str, Any]
RUNS = 5


def shortened(feeds: Feeds, by: int) -> Feeds:
    full = max(array.shape[-1] for array in feeds.values() if array.ndim)

    def cut(array: Any) -> Any:
        if array.shape[-1:] == (full,):
            return array[..., : full - by].copy()
        return array - by if array.dtype.kind == "i" and (array == full).all() else array

    return {name: cut(array) for name, array in feeds.items()}


def seconds(run: Callable[[Feeds], Any], feeds: Feeds) -> float:
    started = time.perf_counter()
    run(feeds)
    return time.perf_counter() - started


def error(model: stepwell.Model, rival: Callable[[Feeds], Any], feeds: Feeds) -> float:
    pairs = zip(model.run(feeds).values(), rival(feeds), strict=True)
    return max(float(np.abs(got - wanted).max() / np.abs(wanted).max()) for got, wanted in pairs)


def measure(path: Path, lengths: int, threads: int) -> list[str]:
    feeds = read_feeds(path)
    others = [shortened(feeds, 7 * (n + 1)) for n in range(lengths)]
    model, rival = stepwell.compile(path, threads=threads), loader("onnxruntime")(path, threads)
    first = seconds(model.run, feeds)
    new = [seconds(model.run, each) for each in others]
    later = stepwell.compile(path, threads=threads)
    later.run(feeds)
    from_disk = statistics.median(seconds(later.run, each) for each in others)
    met = [min(seconds(run, feeds) for _ in range(RUNS)) for run in (model.run, rival)]
    return [
        *(f"{each:.2f}" for each in (first, statistics.median(new), max(new), from_disk)),
        *(f"{1000 * each:.1f}" for each in met),
        f"{max(error(model, rival, each) for each in (feeds, *others)):.1e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--lengths", type=int, default=3, help="how many new lengths to try")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore", stepwell.RecompilationWarning)

    print(
        "| Model | First call, s | New length, s | At worst, s | With its kernels on disk, s "
        "| Length met before, ms | ONNX Runtime, ms | Error |"
    )
    print("|---" + "|--:" * 7 + "|")
    for path in options.models:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["STEPWELL_CACHE_DIR"] = cache
            cells = measure(path, options.lengths, options.threads)
        print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
