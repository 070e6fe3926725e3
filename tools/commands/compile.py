"""Save a model as a bundle, or print or save its IR at one stage, its assembly or its PTX."""

import argparse
import os
import sys
from pathlib import Path

from stepwell.runtime.bundles.bundle import require_replaceable
from stepwell.runtime.errors import UsageError
from stepwell.runtime.files.writing import real_path, replacing
from stepwell.runtime.origin import Origin
from stepwell.tools.common.files import require_writable, write_arrays
from stepwell.tools.common.options import add_model_arguments, whole_number
from stepwell.tools.common.report import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--emit",
        default="bundle",
        metavar="STAGE",
        help="bundle (default), imported, optimized, kernels, scheduled, llvm, asm, ptx",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="PATH",
        help="default: standard output. The weights that saved IR names go to PATH.weights.npz",
    )
    parser.add_argument(
        "--no-weights", action="store_true", help="leave the weights out, to be supplied at load"
    )
    parser.add_argument("--name", help="of a bundle's files and C symbols (default: the model's)")
    parser.add_argument("--seed", type=whole_number, help="for a bundle's random operators")
    parser.add_argument(
        "--refit", type=Path, metavar="DIR", help="give this bundle the model's weights"
    )


def execute(options: argparse.Namespace) -> int:
    path: Path | None = None if str(options.output) == "-" else options.output
    if options.emit != "bundle" and (options.refit or (options.name, options.seed) != (None, None)):
        raise UsageError("--name, --seed and --refit are for bundles. Leave them out, or --emit.")
    if options.refit:
        written = _refit(options, path or options.refit)
    elif path is None and (options.json or options.emit == "bundle"):
        raise UsageError(
            "say where to write with -o PATH, or print a stage with --emit STAGE alone."
        )
    elif path and options.emit == "bundle":
        written = _save_bundle(options, path)
    else:
        written = _emit(options, path)
    if written:
        fields = {"stage": options.emit, "files": list(map(str, written))}
        print_report(options.json, fields, [f"wrote {each}" for each in written])
    return 0


def _save_bundle(options: argparse.Namespace, folder: Path) -> list[Path]:
    from stepwell.pipelines.driver.compilation import opened  # MLIR would slow `--help`
    from stepwell.tools.common.settings import settings_from

    Origin().named(options.name)  # both are refused before the wait for the compiler
    require_replaceable(folder)
    require_writable(options, folders=[folder])
    with opened(options.model, settings_from(options)) as compilation:
        model = compilation.build()
    model.save(folder, weights=not options.no_weights, name=options.name)
    return [folder]


def _refit(options: argparse.Namespace, destination: Path) -> list[Path]:
    from stepwell.pipelines.bundles.refitting import refit
    from stepwell.tools.common.settings import require_no_compiler_flags

    own = {
        "--seed": options.seed is not None,
        "--name": options.name is not None,
        "--no-weights": options.no_weights,
        "--threads": options.threads is not None,
        "--weights": options.weights,
        "--typical": options.typical,
    }
    require_no_compiler_flags(options, own)
    is_in_place = real_path(destination) == real_path(options.refit)
    require_writable(options, folders=[destination], inputs=[] if is_in_place else [options.refit])
    refit(options.model, options.refit, destination)
    return [destination]


def _emit(options: argparse.Namespace, path: Path | None) -> list[Path]:
    from stepwell.pipelines.driver.compilation import opened
    from stepwell.pipelines.driver.stages import print_stage
    from stepwell.pipelines.manager.saved_ir import weights_path
    from stepwell.tools.common.settings import settings_from

    names_weights = options.emit not in ("asm", "ptx") and not options.no_weights
    is_file = path is not None and (os.path.isfile(path) or not os.path.exists(path))
    beside = weights_path(path) if path and is_file and names_weights else None
    require_writable(options, [path, beside])
    with opened(options.model, settings_from(options)) as compilation:
        weights = compilation.weights() if beside else None
        text = print_stage(compilation.module, compilation.pipeline, options.emit)
    if path is None:
        sys.stdout.write(text)
        return []
    with replacing(path) as file:
        file.write(text.encode())
        if beside and weights:
            write_arrays(beside, weights)
            return [path, beside]
    return [path]
