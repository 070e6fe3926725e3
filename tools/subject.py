"""The model that a subcommand works on, with its settings and its inputs."""

import argparse
from collections.abc import Callable, Mapping, Sequence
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
from stepwell.runtime.array_files import read_arrays
from stepwell.runtime.bundle import manifest_from, read_bundle
from stepwell.runtime.errors import InputError, UsageError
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
    """A path is that of saved IR, or of a bundle."""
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
        records=options.records,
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


def read_subject(
    options: argparse.Namespace, destination: Path | None = None, defaults: bool = False
) -> Subject:
    """Everything that the user gave is checked before the wait for the compiler.

    With `defaults`, a feed may take the place of an initializer that is also an input.
    """
    settings = settings_from(options)
    if saved_ir.is_saved_ir(options.model):
        with new_context():
            source, specs = options.model, saved_ir.input_specs(saved_ir.read_module(options.model))
        given = _given_feeds(options, [spec.name for spec in specs], destination)
    else:
        source = load_model(options.model)
        require_supported_operators(source)
        names = [value.name for value in fed_inputs(source.graph)]
        optional = [each.name for each in source.graph.input if defaults and each.name not in names]
        given = _given_feeds(options, names, destination, optional)
        shapes = {**shapes_from_arrays(source.graph, given), **(settings.shapes or {})}
        settings, specs = replace(settings, shapes=shapes), bind_inputs(source.graph, shapes)
    return _subject(source, settings, specs, given, options.seed)


def read_bundle_subject(options: argparse.Namespace, destination: Path | None = None) -> Subject:
    require_no_compiler_flags(options)
    if destination and options.model.resolve() in destination.resolve().parents:
        raise UsageError(f"{destination} is inside the bundle. Write it somewhere else.")
    specs = manifest_from(read_bundle(options.model).fields).inputs
    given = _given_feeds(options, [spec.name for spec in specs], destination)
    return _subject(options.model, settings_from(options), specs, given, options.seed)


def supplied_weights(settings: Settings) -> Feeds:
    """Those of --weights, for a bundle that was saved without its own."""
    arrays = read_arrays(Path(settings.weights)) if settings.weights else {}
    if not isinstance(arrays, dict):
        raise InputError(f"{settings.weights} holds one array, not named weights. Give a .npz.")
    return arrays


def require_no_compiler_flags(
    options: argparse.Namespace, others: Mapping[str, object] | None = None
) -> None:
    """A bundle's code is made already. `others` tells which further flags were given."""
    usual = Settings()
    given = {
        "--target": options.target != usual.target,
        "-O": options.opt_level != usual.opt_level,
        "--precision": options.precision != usual.precision,
        "--shape": options.shape,
        "--records": options.records,
        "--pipeline": options.pipeline,
        "--disable-pass": options.disable_pass,
        "a flag that watches passes": instruments_from(options),
        **(others or {}),
    }
    if flag := next((flag for flag, is_given in given.items() if is_given), None):
        raise UsageError(
            f"{flag} cannot change a bundle, which is compiled already. Leave it out, or compile "
            "the ONNX model."
        )


def _subject(
    source: onnx.ModelProto | Path,
    settings: Settings,
    specs: Sequence[TensorSpec],
    given: Feeds,
    seed: int,
) -> Subject:
    fed = [spec for spec in specs if spec.name in given]
    input_arrays(fed, {spec.name: given[spec.name] for spec in fed})
    return Subject(source, settings, given, [s for s in specs if s.name not in given], seed)


def source_files(options: argparse.Namespace) -> list[Path]:
    """What a subcommand reads, and so must not write over."""
    named = [options.model, options.weights, options.pipeline, saved_ir.weights_path(options.model)]
    return [Path(each) for each in [*named, options.records] if each]


def _given_feeds(
    options: argparse.Namespace,
    names: list[str],
    destination: Path | None,
    optional: Sequence[str] = (),
) -> Feeds:
    """A file is for an optional input only where the user says so."""
    files = [parse_source(text, [*names, *optional]) for text in options.input]
    if destination:
        require_writable(destination, [*source_files(options), *(path for _, path in files)])
    required = read_feeds((each for each in files if each[0] not in optional), names)
    return required | read_feeds((each for each in files if each[0] in optional), optional)
