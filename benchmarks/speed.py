"""Time Stepwell beside ONNX Runtime and OpenVINO, once its outputs have been checked.

The engines take turns, and each keeps the best of its rounds' medians.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

from engines import in_own_process, installed_engines, loader, read_feeds

from stepwell.runtime.process.timing import repeated, seconds_of

SECONDS_PER_ROUND = 1


def median_seconds(engine: str, path: Path, threads: int) -> float:
    run, feeds = loader(engine)(path, threads), read_feeds(path)
    run(feeds)
    return statistics.median(repeated(lambda: seconds_of(lambda: run(feeds)), SECONDS_PER_ROUND))


def require_agreement(path: Path, threads: int) -> None:
    """`run --check` allows for the roundings of a quantised model."""
    from stepwell.tools.main import main as stepwell

    arguments = ["run", path, "--check", "--input", path.with_suffix(".npz"), "--threads", threads]
    with contextlib.redirect_stdout(io.StringIO()) as report:
        status = stepwell(list(map(str, arguments)))
    if status:
        raise SystemExit(f"Stepwell's outputs did not pass their check:\n{report.getvalue()}")


def race(engines: list[str], path: Path, threads: int, rounds: int) -> list[float]:
    in_own_process(require_agreement, path, threads)
    turns = [
        [in_own_process(median_seconds, e, path, threads) for e in engines] for _ in range(rounds)
    ]
    return [min(times) for times in zip(*turns, strict=True)]


def table_row(model: str, threads: int, times: list[float]) -> str:
    """The speed-up is over the faster rival."""
    cells = " | ".join(f"{float(f'{seconds * 1e3:.3g}'):g}" for seconds in times)
    return f"| {model} | {threads} | {cells} | {min(times[1:]) / times[0]:.2f}x |"


def main() -> None:
    from workloads import CASES, NETWORKS, write_workload  # the engines' processes need none of it

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=NETWORKS + CASES, help="names, or ONNX files")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options, engines = parser.parse_args(), installed_engines()
    if "onnxruntime" not in engines:
        parser.error("install onnxruntime, which is both a rival and the reference")

    print(", ".join(f"{engine} {version}" for engine, version in engines.items()), end="\n\n")
    headings = ["Threads", *(f"{engine}, ms" for engine in engines), "Speed-up"]
    print(f"| Model | {' | '.join(headings)} |\n|---{'|--:' * len(headings)}|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            path = write_workload(name, Path(folder))
            for threads in options.threads:
                times = race(list(engines), path, threads, options.rounds)
                print(table_row(Path(name).stem, threads, times), flush=True)


if __name__ == "__main__":
    main()
