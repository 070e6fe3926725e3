"""Start the tuner from bad schedules, and see how near each strategy comes to the best known.

The best known is the fastest of the default and of everything that any run here finds.
"""

import argparse
import re
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from tuning import relative_times

import stepwell
from stepwell.dialects.targets.machine import Machine
from stepwell.passes.cpu.kernel import Kernel
from stepwell.passes.cpu.schedule.choose_schedules import ChooseSchedules
from stepwell.passes.cpu.schedule.default_schedule import default_schedule, schedule_around
from stepwell.passes.cpu.schedules import Schedule, WinogradSchedule

# The image's shape, channels last; the filters' shape; and the attributes of Conv.
LAYERS = {
    "1x1, 28x28x512 to 128": ((28, 28, 512), (128, 512, 1, 1), ""),
    "3x3 by Winograd, 26x26x128": ((26, 26, 128), (128, 128, 3, 3), ""),
    "3x3 depthwise, 58x58x144": ((58, 58, 144), (144, 1, 3, 3), "<group = 144>"),
    "3x3 of stride 2, 29x29x128": ((29, 29, 128), (128, 128, 3, 3), "<strides = [2,2]>"),
}
STRATEGIES = ("evolution", "random")


def layer(image: tuple[int, ...], filters: tuple[int, ...], attributes: str) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 19]>
        layer (float{[1, *image]} x) => (y) {{
            first = Transpose <perm = [0,3,1,2]> (x)  c = Conv {attributes} (first, w)
            r = Relu (c)  y = Transpose <perm = [0,2,3,1]> (r)
        }}""")
    weights = np.random.default_rng(0).standard_normal(filters, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def bad_schedule(kernel: Kernel, machine: Machine) -> Schedule:
    """One vector at a time, with no blocks, no unrolling and no prefetch."""
    usual = default_schedule(kernel, machine)
    if isinstance(usual, WinogradSchedule):
        return replace(
            usual, block=1, rows=1, unroll=1, prefetch_weights=False, prefetch_images=False
        )
    nest, schedule = kernel[0], usual[0]
    if len(kernel) > 1 or nest.product is None:  # a copy, or a border of the weights
        return usual
    tile = replace(schedule.tile, rows=1, columns=schedule.tile.width)
    plain = {"row_block": 1, "prefetch_weights": False, "prefetch_results": False}
    return (
        replace(schedule_around(nest, tile, machine), unroll=(1,) * len(nest.reduced), **plain),
    )


def starting_badly(pipeline: stepwell.Pipeline) -> stepwell.Pipeline:
    return pipeline.replace("choose-schedules", ChooseSchedules(bad_schedule))


def tuned(model: onnx.ModelProto, **search: object) -> stepwell.Model:
    """Only the kernel's schedule is tuned, not the layer's algorithm."""
    settings = {"threads": 1, "pipeline": starting_badly}
    main = stepwell.emit(model, "scheduled", **settings).partition("func.func @main")[2]
    kernel = re.findall(r"call @((?:contraction|winograd)\w+)", main)[0]
    with tempfile.TemporaryDirectory() as folder:
        settings["records"] = Path(folder, "log.jsonl")
        stepwell.tune(model, only=kernel, **settings, **search)
        return stepwell.compile(model, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("| Layer | Start | Default | Evolution, each seed | Random search, each seed |")
    print("|---|--:|--:|--:|--:|")
    everything: dict[str, list[float]] = {strategy: [] for strategy in STRATEGIES}
    for name, (image, *rest) in LAYERS.items():
        model = layer(image, *rest)
        models = [stepwell.compile(model, threads=1, pipeline=p) for p in (None, starting_badly)]
        for strategy in STRATEGIES:
            for seed in range(options.seeds):
                models.append(tuned(model, strategy=strategy, seed=seed, trials=options.trials))
        feeds = {"x": np.random.default_rng(0).standard_normal((1, *image), np.float32)}
        times = np.array(relative_times(models, feeds, seconds=8))
        default, start, *found = times / times.min()
        cells = [f"{start:.2f}", f"{default:.2f}"]
        for strategy, own in zip(STRATEGIES, np.split(np.array(found), 2), strict=True):
            everything[strategy] += list(own)
            cells.append(", ".join(f"{each:.2f}" for each in own))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(each):.3f}" for each in everything.values())
    print(f"| geometric mean | | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
