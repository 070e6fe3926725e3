"""The model that a subcommand works on, with its settings and its inputs."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import onnx

from stepwell.dialects.builtin import new_context
from stepwell.dialects.onnx.loading import load_model
from stepwell.dialects.onnx.signature import bind_inputs, fed_inputs, shapes_from_arrays
from stepwell.dialects.onnx.validation import require_supported_operators
from stepwell.pipelines import saved_ir
from stepwell.pipelines.compilation import Settings
from stepwell.pipelines.instruments import DumpIR, Instrument, PrintIR, TimePasses
from stepwell.runtime.errors import InputError
from stepwell.runtime.feeds import input_arrays
from stepwell.runtime.memory import Array
from stepwell.runtime.program import TensorSpec
from stepwell.tools.feeds import parse_source, random_feeds, read_feeds
from stepwell.tools.files import require_writable
from stepwell.tools.options import given_shapes

T = TypeVar("T")
Feeds = dict[str, Array]


@dataclass(frozen=True)
class Subject:
    source: onnx.ModelProto | Path
    """A path is that of saved IR."""
    settings: Settings
    given: Feeds
    missing: Sequence[TensorSpec]
    seed: int

    def with_feeds(self, use: Callable[[Feeds], T]) -> tuple[Feeds, T]:
        """Inputs that were not given are drawn at random."""
        try:
            feeds = self.given | random_feeds(self.missing, self.seed)
            return feeds, use(feeds)
        except InputError:  # random integers may be indices into a short axis
            feeds = self.given | random_feeds(self.missing, self.seed, largest=1)
            return feeds, use(feeds)


def settings_from(options: argparse.Namespace) -> Settings:
    return Settings(
        target=options.target,
        opt_level=options.opt_level,
        shapes=given_shapes(options),
        threads=options.threads,
        precision=options.precision,
        pipeline=options.pipeline,
        instruments=instruments_from(options),
        weights=options.weights,
        disabled=options.disable_pass,
    )


def instruments_from(options: argparse.Namespace) -> list[Instrument]:
    instruments: list[Instrument] = []
    if options.print_ir_after or options.print_ir_after_all or options.print_ir_after_change:
        names = [] if options.print_ir_after_all else options.print_ir_after
        instruments.append(PrintIR(*names, changed_only=options.print_ir_after_change))
    if options.dump_ir:
        instruments.append(DumpIR(options.dump_ir))
    if options.time_passes:
        instruments.append(TimePasses())
    return instruments


def read_subject(options: argparse.Namespace, destination: Path | None = None) -> Subject:
    """Everything that the user gave is checked before the wait for the compiler."""
    settings = settings_from(options)
    if saved_ir.is_saved_ir(options.model):
        with new_context():
            source, specs = options.model, saved_ir.input_specs(saved_ir.read_module(options.model))
        given = _given_feeds(options, [spec.name for spec in specs], destination)
    else:
        source = load_model(options.model)
        require_supported_operators(source)
        given = _given_feeds(
            options, [value.name for value in fed_inputs(source.graph)], destination
        )
        shapes = {**shapes_from_arrays(source.graph, given), **(settings.shapes or {})}
        settings, specs = replace(settings, shapes=shapes), bind_inputs(source.graph, shapes)
    input_arrays([spec for spec in specs if spec.name in given], given)
    missing = [spec for spec in specs if spec.name not in given]
    return Subject(source, settings, given, missing, options.seed)


def source_files(options: argparse.Namespace) -> list[Path]:
    """What a subcommand reads, and so must not write over."""
    named = [options.model, options.weights, options.pipeline, saved_ir.weights_path(options.model)]
    return [Path(each) for each in named if each]


def _given_feeds(options: argparse.Namespace, names: list[str], destination: Path | None) -> Feeds:
    files = [parse_source(text, names) for text in options.input]
    if destination:
        require_writable(destination, [*source_files(options), *(path for _, path in files)])
    return read_feeds(files, names)
