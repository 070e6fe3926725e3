"""Time from a model's file to a model that can run, and measure a run's peak memory.

Stepwell is timed with an empty cache and with a warm one. Each figure is the best of its rounds.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from engines import in_own_process, loader, peak_bytes, read_feeds


def load_and_run(engine: str, path: Path, cache: str) -> tuple[float, float]:
    """Seconds to load, and the process's peak in bytes after one run."""
    os.environ["STEPWELL_CACHE_DIR"] = cache
    load, feeds = loader(engine), read_feeds(path)
    started = time.perf_counter()
    run = load(path, 1)
    seconds = time.perf_counter() - started
    run(feeds)
    return seconds, peak_bytes()


def one_round(path: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        engines = "stepwell", "stepwell", "onnxruntime"
        cold, warm, rival = (in_own_process(load_and_run, each, path, cache) for each in engines)
    return [cold[0], warm[0], rival[0], cold[1], rival[1]]


def main() -> None:
    from workloads import NETWORKS, write_workload  # the engines' processes need none of it

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = [*NETWORKS, "depthwise-deconv-upsample16"]
    parser.add_argument("models", nargs="*", default=default, help="names, or ONNX files")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print(
        "| Model | Empty cache, s | Warm cache, s | ONNX Runtime, s | Peak, GB | ONNX Runtime, GB |"
    )
    print("|---" + "|--:" * 5 + "|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            path = write_workload(name, Path(folder))
            rounds = [one_round(path) for _ in range(options.rounds)]
        best = [min(figures) for figures in zip(*rounds, strict=True)]
        cells = [f"{seconds:.3f}" for seconds in best[:3]] + [f"{n / 1e9:.2f}" for n in best[3:]]
        print(f"| {Path(name).stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
