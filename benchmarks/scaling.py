"""How run time grows with the image and the batch, and compile time with the graph."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from workloads import write_workload

import stepwell

SHAPES = [(1, 3, 224, 224), (8, 3, 224, 224), (1, 3, 448, 448)]


def cost_per_pixel(name: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = onnx.load(write_workload(name, Path(folder)))
    image = source.graph.input[0].name
    models = [stepwell.compile(source, shapes={image: shape}, threads=1) for shape in SHAPES]

    def seconds(model: stepwell.Model, shape: tuple[int, ...]) -> float:
        feeds = {image: np.random.default_rng(0).standard_normal(shape, np.float32)}
        outputs, started = model.run(feeds), time.perf_counter()
        model.run(feeds, outputs)
        return time.perf_counter() - started

    times = np.median([list(map(seconds, models, SHAPES)) for _ in range(rounds)], axis=0)
    print(f"| Input of {Path(name).stem} | ms | ms for each 224x224 pixels |\n|---|--:|--:|")
    for shape, taken in zip(SHAPES, times * 1e3, strict=True):
        share = np.prod(shape) / np.prod(SHAPES[0])
        print(f"| {'x'.join(map(str, shape))} | {taken:.1f} | {taken / share:.1f} |")


def deep_network(nodes: int) -> onnx.ModelProto:
    """Residual blocks of five nodes, each with weights of its own."""
    blocks = [
        f"""a{n} = Conv <pads = [1,1,1,1]> (x{n}, u{n})  r{n} = Relu (a{n})
        b{n} = Conv (r{n}, v{n})  s{n} = Add (b{n}, x{n})  x{n + 1} = Tanh (s{n})"""
        for n in range(nodes // 5)
    ]
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 19]>
        deep (float[1,16,12,12] x0) => (x{len(blocks)}) {{ {" ".join(blocks)} }}""")
    generator = np.random.default_rng(0)
    for n in range(len(blocks)):
        for name, side in (f"u{n}", 3), (f"v{n}", 1):
            weights = generator.standard_normal((16, 16, side, side), np.float32) / 12
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def compile_time(sizes: list[int]) -> None:
    print("| Nodes | Compile from an empty cache, s | ms for each node |\n|--:|--:|--:|")
    for nodes in sizes:
        model = deep_network(nodes)
        with tempfile.TemporaryDirectory() as os.environ["STEPWELL_CACHE_DIR"]:
            started = time.perf_counter()
            stepwell.compile(model, threads=1)
            taken = time.perf_counter() - started
        print(f"| {nodes} | {taken:.1f} | {taken / nodes * 1e3:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50", help="a name, or an ONNX file")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--nodes", type=int, nargs="*", default=[1000, 3000, 10000])
    options = parser.parse_args()
    cost_per_pixel(options.model, options.rounds)
    print()
    compile_time(options.nodes)


if __name__ == "__main__":
    main()
