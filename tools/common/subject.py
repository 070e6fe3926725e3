"""The model that a subcommand works on, with its settings and its inputs."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import onnx

from stepwell.dialects.builtin import new_context
from stepwell.dialects.onnx.conversion.validation import require_supported_operators
from stepwell.dialects.onnx.loading.models import load_model
from stepwell.dialects.onnx.loading.signature import Signature, fed_inputs, shapes_from_arrays
from stepwell.pipelines.driver.settings import Settings
from stepwell.pipelines.manager import saved_ir
from stepwell.runtime.bundles.bundle import manifest_from, read_bundle
from stepwell.runtime.errors import InputError, UsageError
from stepwell.runtime.feeds import input_arrays
from stepwell.runtime.files.array_files import read_arrays
from stepwell.runtime.files.writing import real_path
from stepwell.runtime.memory import Array
from stepwell.runtime.program import TensorSpec
from stepwell.tools.common.feeds import parse_source, random_feeds, read_feeds
from stepwell.tools.common.files import require_writable
from stepwell.tools.common.settings import require_no_compiler_flags, settings_from

T = TypeVar("T")
Feeds = dict[str, Array]


@dataclass(frozen=True)
class Subject:
    source: onnx.ModelProto | Path
    """A path is that of saved IR, or of a bundle."""
    settings: Settings
    given: Feeds
    missing: Sequence[TensorSpec]

    def repeatable(self) -> "Subject":
        """For runs that are to be compared, and so must draw the same random numbers."""
        return replace(self, settings=replace(self.settings, seed=self.settings.seed or 0))

    def with_feeds(self, use: Callable[[Feeds], T]) -> tuple[Feeds, T]:
        """Inputs that were not given are drawn at random."""
        seed = self.settings.seed or 0
        try:
            feeds = self.given | random_feeds(self.missing, seed)
            return feeds, use(feeds)
        except InputError:  # random integers may be indices into a short axis
            feeds = self.given | random_feeds(self.missing, seed, largest=1)
            return feeds, use(feeds)


def read_subject(
    options: argparse.Namespace,
    destination: Path | None = None,
    defaults: bool = False,
    folder: Path | None = None,
) -> Subject:
    """Everything that the user gave is checked before the wait for the compiler.

    The command will write the file `destination`, or in `folder`.
    With `defaults`, a feed may take the place of an initializer that is also an input.
    """
    settings = settings_from(options)
    if saved_ir.is_saved_ir(options.model):
        with new_context():
            source, specs = options.model, saved_ir.input_specs(saved_ir.read_module(options.model))
        given = _given_feeds(options, [spec.name for spec in specs], destination, folder=folder)
    else:
        source = load_model(options.model)
        require_supported_operators(source)
        names = [value.name for value in fed_inputs(source.graph)]
        optional = [each.name for each in source.graph.input if defaults and each.name not in names]
        given = _given_feeds(options, names, destination, optional, folder)
        shapes = {**shapes_from_arrays(source.graph, given), **(settings.shapes or {})}
        settings, specs = (
            replace(settings, shapes=shapes),
            [each.bound() for each in Signature(source.graph, shapes).inputs],
        )
    return _subject(source, settings, specs, given)


def read_bundle_subject(options: argparse.Namespace, destination: Path | None = None) -> Subject:
    require_no_compiler_flags(options)
    if destination and real_path(options.model) in real_path(destination).parents:
        raise UsageError(f"{destination} is inside the bundle. Write it somewhere else.")
    specs = manifest_from(read_bundle(options.model).fields).fed_inputs
    given = _given_feeds(options, [spec.name for spec in specs], destination)
    return _subject(options.model, settings_from(options), specs, given)


def supplied_weights(settings: Settings) -> Feeds:
    """Those of --weights, for a bundle that was saved without its own."""
    arrays = read_arrays(Path(settings.weights)) if settings.weights else {}
    if not isinstance(arrays, dict):
        raise InputError(f"{settings.weights} holds one array, not named weights. Give a .npz.")
    return arrays


def _subject(
    source: onnx.ModelProto | Path,
    settings: Settings,
    specs: Sequence[TensorSpec],
    given: Feeds,
) -> Subject:
    fed = [spec for spec in specs if spec.name in given]
    input_arrays(fed, {spec.name: given[spec.name] for spec in fed})
    return Subject(source, settings, given, [s for s in specs if s.name not in given])


def _given_feeds(
    options: argparse.Namespace,
    names: list[str],
    destination: Path | None,
    optional: Sequence[str] = (),
    folder: Path | None = None,
) -> Feeds:
    """A file is for an optional input only where the user says so."""
    files = [parse_source(text, [*names, *optional]) for text in options.input]
    require_writable(options, [destination], [folder], inputs=[path for _, path in files])
    required = read_feeds((each for each in files if each[0] not in optional), names)
    return required | read_feeds((each for each in files if each[0] in optional), optional)
