"""Measure the peak memory of a process that loads a bundle and runs it, beside ONNX Runtime's."""

import argparse
import tempfile
from pathlib import Path

from bundles import save_bundle
from engines import in_own_process, loader, peak_bytes, read_feeds

RUNS = 3


def bundle_peak(path: Path, folder: Path, threads: int) -> int:
    from stepwell import load

    model, feeds, outputs = load(folder, threads=threads), read_feeds(path), None
    for _ in range(RUNS):
        outputs = model.run(feeds, outputs)
    return peak_bytes()


def rival_peak(path: Path, threads: int) -> int:
    run, feeds = loader("onnxruntime")(path, threads), read_feeds(path)
    for _ in range(RUNS):
        run(feeds)
    return peak_bytes()


def measure(path: Path, threads: int) -> list[int]:
    in_own_process(save_bundle, path, folder := path.with_name("bundle"), threads)
    sizes = [each.stat().st_size for each in (path, folder / "model.weights")]
    ours = in_own_process(bundle_peak, path, folder, threads)
    return [*sizes, ours, in_own_process(rival_peak, path, threads)]


def main() -> None:
    from workloads import NETWORKS, write_workload  # the engines' processes need none of it

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=NETWORKS, help="names, or ONNX files")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    print("| Model | ONNX file, MB | Prepared weights, MB | Peak, MB | ONNX Runtime, MB |")
    print("|---" + "|--:" * 4 + "|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            sizes = measure(write_workload(name, Path(folder)), options.threads)
        cells = " | ".join(f"{size / 1e6:.0f}" for size in sizes)
        print(f"| {Path(name).stem} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
