"""Tune whole models, then time each beside its untuned self, in turns."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from engines import Feeds, read_feeds
from workloads import write_workload

import stepwell
from stepwell.pipelines.common.comparison import compare
from stepwell.runtime.process.timing import repeated, seconds_of


def relative_times(models: Sequence[stepwell.Model], feeds: Feeds, seconds: float) -> list[float]:
    """Each model's median share of the first one's time. A turn's first run warms the caches."""
    outputs = [model.run(feeds) for model in models]
    for name, expected in outputs[0].items():
        if not all(compare(each[name], expected, opt_level=3).agrees for each in outputs):
            raise SystemExit(f"tuning changed the output {name!r}")

    def turn(model: stepwell.Model, out: Feeds) -> float:
        _, *times = repeated(lambda: seconds_of(lambda: model.run(feeds, out)), 0.03)
        return statistics.median(times)

    rounds = list(repeated(lambda: list(map(turn, models, outputs)), seconds))
    return [statistics.median(each[n] / each[0] for each in rounds) for n in range(len(models))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet_v2", "unet"])
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the logs")
    options, gains = parser.parse_args(), []
    print("| Model | Trials | Speed-up that the tuner expects | Measured |\n|---|--:|--:|--:|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            path = write_workload(name, Path(folder))
            log = (options.logs or Path(folder)) / f"{Path(name).stem}.jsonl"
            report = stepwell.tune(path, options.budget, log, threads=options.threads)
            pair = [stepwell.compile(path, threads=options.threads, records=r) for r in (None, log)]
            gains.append(1 / relative_times(pair, read_feeds(path), seconds=10)[1])
        expected = report.default_seconds / report.tuned_seconds
        row = Path(name).stem, report.trials, f"{expected:.3f}x", f"{gains[-1]:.3f}x"
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(gains):.3f}x |")


if __name__ == "__main__":
    main()
