"""What `run` and `bench` both begin with: the model compiled, fed and run once."""

import argparse
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from stepwell.dialects.onnx.loading import load_model
from stepwell.dialects.onnx.signature import bind_inputs, fed_inputs, shapes_from_arrays
from stepwell.dialects.onnx.validation import require_supported_operators
from stepwell.pipelines.compiler import compile
from stepwell.pipelines.cuda_targets import is_cuda
from stepwell.runtime.cuda.device import open_device
from stepwell.runtime.errors import InputError
from stepwell.runtime.feeds import input_arrays
from stepwell.runtime.memory import Array
from stepwell.runtime.model import Model
from stepwell.runtime.program import TensorSpec
from stepwell.tools.feeds import parse_source, random_feeds, read_feeds
from stepwell.tools.files import require_writable
from stepwell.tools.options import given_shapes
from stepwell.tools.report import counted, duration, printable


@dataclass(frozen=True)
class Trial:
    source: onnx.ModelProto
    model: Model
    feeds: dict[str, Array]
    random_inputs: list[str]
    outputs: dict[str, Array]
    processor: str
    """What the model runs on, in words."""
    compile_seconds: float
    run_seconds: float

    @property
    def fields(self) -> dict[str, Any]:
        """How a JSON report begins."""
        return {
            "random_inputs": self.random_inputs,
            "compile_seconds": self.compile_seconds,
            "threads": self.model.threads,
        }

    @property
    def lines(self) -> list[str]:
        """How a report for people begins."""
        drawn = f"random inputs: {', '.join(map(printable, self.random_inputs))}"
        return [drawn] * bool(self.random_inputs) + [
            f"compiled in {duration(self.compile_seconds)}"
        ]


def start_trial(options: argparse.Namespace, destination: Path | None = None) -> Trial:
    """Everything that the user gave is checked before the wait for the compiler."""
    shapes, source = given_shapes(options), load_model(options.model)
    require_supported_operators(source.graph)
    names = [value.name for value in fed_inputs(source.graph)]
    files = [parse_source(text, names) for text in options.input]
    if destination:
        require_writable(destination, [options.model, *(path for _, path in files)])
    given = read_feeds(files, names)
    shapes = shapes_from_arrays(source.graph, given) | shapes
    specs = bind_inputs(source.graph, shapes)
    input_arrays([spec for spec in specs if spec.name in given], given)

    processor = open_device(0).name if is_cuda(options.target) else None
    started = time.perf_counter()
    model = compile(
        source, options.target, options.opt_level, shapes, options.threads, options.precision
    )
    compile_seconds = time.perf_counter() - started
    missing = [spec for spec in specs if spec.name not in given]
    feeds, outputs, run_seconds = _first_run(model, given, missing, options.seed)
    random_inputs = [spec.name for spec in missing]
    processor = processor or counted(model.threads, "thread")
    return Trial(
        source, model, feeds, random_inputs, outputs, processor, compile_seconds, run_seconds
    )


def _first_run(
    model: Model, given: Mapping[str, Array], missing: Sequence[TensorSpec], seed: int
) -> tuple[dict[str, Array], dict[str, Array], float]:
    def attempt(drawn: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array], float]:
        feeds, started = {**given, **drawn}, time.perf_counter()
        return feeds, model.run(feeds), time.perf_counter() - started

    try:
        return attempt(random_feeds(missing, seed))
    except InputError:  # random integers may be indices into a short axis
        return attempt(random_feeds(missing, seed, largest=1))
