"""Save a model as a bundle, or print or save its IR at one stage, its assembly or its PTX."""

import argparse
import sys
from pathlib import Path

from stepwell.runtime.bundle import require_replaceable
from stepwell.runtime.errors import UsageError
from stepwell.tools.files import replacing, require_writable, write_arrays
from stepwell.tools.options import add_model_arguments, given_shapes
from stepwell.tools.report import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--emit",
        default="bundle",
        metavar="STAGE",
        help="bundle (default; CUDA only), imported, optimized, kernels, scheduled, llvm, asm, ptx",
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


def execute(options: argparse.Namespace) -> int:
    path: Path | None = None if str(options.output) == "-" else options.output
    if path is None and (options.json or options.emit == "bundle"):
        raise UsageError(
            "say where to write with -o PATH, or print a stage with --emit STAGE alone."
        )
    written = (
        _save_bundle(options, path) if path and options.emit == "bundle" else _emit(options, path)
    )
    if written:
        fields = {"stage": options.emit, "files": list(map(str, written))}
        print_report(options.json, fields, [f"wrote {each}" for each in written])
    return 0


def _save_bundle(options: argparse.Namespace, folder: Path) -> list[Path]:
    from stepwell.pipelines.compiler import compile  # MLIR would slow `--help`

    if options.target.startswith("cpu"):
        raise UsageError(
            "only a CUDA target makes a bundle. Add --target cuda:sm_90, or --emit STAGE."
        )
    require_replaceable(folder)
    shapes, level = given_shapes(options), options.opt_level
    model = compile(
        options.model, options.target, level, shapes, options.threads, options.precision
    )
    model.save(folder, weights=not options.no_weights)
    return [folder]


def _emit(options: argparse.Namespace, path: Path | None) -> list[Path]:
    from stepwell.pipelines.compiler import emit_with_weights
    from stepwell.pipelines.targets import describe_target

    if path:
        require_writable(path, [options.model])
    shapes, level = given_shapes(options), options.opt_level
    target = describe_target(options.target, options.threads, options.precision)
    text, weights = emit_with_weights(options.model, options.emit, target, level, shapes)
    if path is None:
        sys.stdout.write(text)
        return []
    written, names_weights = [path], options.emit not in ("asm", "ptx") and not options.no_weights
    with replacing(path) as file:
        file.write(text.encode())
        if weights and names_weights and (path.is_file() or not path.exists()):
            written.append(path.with_name(f"{path.name}.weights.npz"))
            write_arrays(written[-1], weights)
    return written
