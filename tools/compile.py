"""Print or save a model's IR at one stage, or its assembly."""

import argparse
import sys
from pathlib import Path

from stepwell.runtime.errors import UsageError
from stepwell.tools.files import replacing, require_writable, write_arrays
from stepwell.tools.options import add_model_arguments, given_shapes
from stepwell.tools.report import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--emit",
        required=True,
        metavar="STAGE",
        help="imported, optimized, kernels, scheduled, llvm or asm",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="PATH",
        help="default: standard output. The weights that saved IR names go to PATH.weights.npz",
    )


def execute(options: argparse.Namespace) -> int:
    from stepwell.pipelines.compiler import emit_with_weights  # MLIR would slow `--help`

    path: Path | None = None if str(options.output) == "-" else options.output
    if path:
        require_writable(path, [options.model])
    elif options.json:
        raise UsageError("--json reports on the files that were written. Add -o PATH.")
    shapes = given_shapes(options)
    text, weights = emit_with_weights(
        options.model, options.emit, options.target, options.opt_level, shapes, options.threads
    )
    if path is None:
        sys.stdout.write(text)
        return 0
    written = [path]
    with replacing(path) as file:
        file.write(text.encode())
        if weights and options.emit != "asm" and (path.is_file() or not path.exists()):
            written.append(path.with_name(f"{path.name}.weights.npz"))
            write_arrays(written[-1], weights)
    fields = {"stage": options.emit, "files": list(map(str, written))}
    print_report(options.json, fields, [f"wrote {each}" for each in written])
    return 0
