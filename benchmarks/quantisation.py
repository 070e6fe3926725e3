"""Quantise image classifiers, and count how often int8 keeps float32's top class.

ONNX Runtime's static quantiser gets the same crops, and each runtime runs its own models.
"""

import argparse
import contextlib
import io
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from engines import in_own_process
from photographs import crops
from speed import median_seconds

CALIBRATION_SEED, TEST_SEED = 0, 1
RIVAL_METHODS = {"minmax": "MinMax", "percentile": "Percentile", "entropy": "Entropy"}


def logits(run: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    return np.stack([run(crop).flatten() for crop in crops(count, TEST_SEED)]).astype(np.float64)


def stepwell_logits(source: Path, options: argparse.Namespace) -> np.ndarray:
    import stepwell

    model = stepwell.compile(source, threads=options.threads)
    fed, result = model.inputs[0].name, model.outputs[0].name
    return logits(lambda crop: model.run({fed: crop})[result], options.crops)


def quantise(source: Path, folder: Path, options: argparse.Namespace) -> None:
    """Writes a model for each method, from one profile."""
    import stepwell

    samples = crops(options.calibration_crops, CALIBRATION_SEED)
    profile = stepwell.quantize(source, samples, threads=options.threads).profile
    for method in options.methods:
        stepwell.quantize(source, profile=profile, method=method).save(folder / f"{method}.onnx")


def rival_logits(source: Path, method: str, options: argparse.Namespace) -> np.ndarray:
    """Preprocessed as it recommends, per channel, and with kernels that cannot saturate."""
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({fed: crop} for crop in samples), None)

    logging.disable(logging.WARNING)
    fed = onnxruntime.InferenceSession(source).get_inputs()[0].name
    samples = crops(options.calibration_crops, CALIBRATION_SEED)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    settings.add_session_config_entry("session.x64quantprecision", "1")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        prepared, written = Path(folder, "prepared.onnx"), Path(folder, "int8.onnx")
        # Symbolic inference is for transformers, and needs SymPy.
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            written,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            calibrate_method=quantization.CalibrationMethod[RIVAL_METHODS[method]],
        )
        session = onnxruntime.InferenceSession(written, settings)
    return logits(lambda crop: session.run(None, {fed: crop})[0], options.crops)


def print_agreement(source: Path, folder: Path, options: argparse.Namespace) -> None:
    exact = in_own_process(stepwell_logits, source, options)

    def cells(found: np.ndarray) -> str:
        decibels = 10 * np.log10(np.square(exact).sum() / np.square(found - exact).sum())
        return f"{np.mean(found.argmax(1) == exact.argmax(1)):.1%} | {decibels:.1f}"

    for method in options.methods:
        ours = in_own_process(stepwell_logits, folder / f"{method}.onnx", options)
        theirs = in_own_process(rival_logits, source, method, options)
        print(f"| {source.stem} | {method} | {cells(ours)} | {cells(theirs)} |", flush=True)


def bundle_weight_bytes(source: Path) -> int:
    import stepwell

    with tempfile.TemporaryDirectory() as folder:
        stepwell.compile(source).save(Path(folder, "bundle"))
        return sum(file.stat().st_size for file in Path(folder).rglob("*.weights"))


def print_cost(source: Path, folder: Path, options: argparse.Namespace) -> None:
    import stepwell

    paths = [folder / "float.onnx", folder / f"{options.methods[0]}.onnx"]
    shutil.copy(source, paths[0])
    feeds = {stepwell.compile(source).inputs[0].name: next(crops(1, TEST_SEED))}
    for path in paths:
        np.savez(path.with_suffix(".npz"), **feeds)
    turns = [
        [in_own_process(median_seconds, "stepwell", path, options.threads) for path in paths]
        for _ in range(options.rounds)
    ]
    slow, fast = np.min(turns, axis=0) * 1e3
    size, weights = source.stat().st_size / 1e6, bundle_weight_bytes(paths[1]) / 1e6
    times = f"{slow:.1f} | {fast:.1f} | {slow / fast:.2f}x"
    print(f"| {source.stem} | {times} | {size:.1f} | {weights:.1f} | {weights / size:.1%} |")


def main() -> None:
    from stepwell.tools.quantize.recipe import METHODS, Recipe

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="ONNX files that take one 1x3x224x224 image")
    add("--methods", nargs="+", choices=METHODS, default=[Recipe.method])
    add("--calibration-crops", type=int, default=55)
    add("--crops", type=int, default=550, help="on which agreement is counted")
    add("--speed", action="store_true", help="compare speed and size with float32 instead")
    add("--threads", type=int, default=1)
    add("--rounds", type=int, default=3)
    options = parser.parse_args()

    if options.speed:
        print(
            "| Model | fp32, ms | int8, ms | Speed-up | fp32 file, MB | int8 weights, MB | Share |"
        )
        print("|---" + "|--:" * 6 + "|")
    else:
        print(f"{options.calibration_crops} crops to calibrate, and {options.crops} others.\n")
        print("| Model | Method | Stepwell | SNR, dB | ONNX Runtime | SNR, dB |")
        print("|---|---" + "|--:" * 4 + "|")
    for source in options.models:
        with tempfile.TemporaryDirectory() as folder:
            in_own_process(quantise, source, Path(folder), options)
            (print_cost if options.speed else print_agreement)(source, Path(folder), options)


if __name__ == "__main__":
    main()
