"""Calibrate a model on sample data, and write it as an int8 QDQ model."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from stepwell.tools.common.files import require_writable
from stepwell.tools.common.options import add_model_arguments, positive_number, whole_number
from stepwell.tools.common.report import counted, print_report, printable, table
from stepwell.tools.quantize.recipe import DEFAULT_PERCENTILE, METHODS, Recipe

if TYPE_CHECKING:
    from stepwell.tools.quantize.quantizer import Quantized


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("quantisation").add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the model to write")
    add("--calibration", type=Path, metavar="DATA", help="a folder of .npy, .npz or .pb")
    add("--profile", type=Path, metavar="FILE.json", help="take the values from a saved profile")
    add("--save-profile", type=Path, metavar="FILE.json", help="default: OUT.profile.json")
    add("--method", choices=METHODS, default=Recipe.method, help=f"default: {Recipe.method}")
    add("--percentile", type=positive_number, metavar="P", help=f"default: {DEFAULT_PERCENTILE}")
    add(
        "--keep-float",
        action="append",
        default=[],
        metavar="NAME",
        help="a layer to leave in float, or a pattern with *; may be repeated",
    )
    add("--keep-worst", type=whole_number, default=0, metavar="N", help="and the N noisiest too")


def execute(options: argparse.Namespace) -> int:
    from stepwell.tools.common.settings import settings_from
    from stepwell.tools.quantize.quantizer import quantize_with  # MLIR would slow `--help`

    recipe = Recipe(options.method, options.percentile, options.keep_float, options.keep_worst)
    profile_path = _checked_destinations(options)
    settings = settings_from(options)
    result = quantize_with(options.model, options.calibration, options.profile, recipe, settings)
    if profile_path:
        result.profile.save(profile_path)
    result.save(options.output)
    fields = {
        "output": str(options.output),
        "profile": str(profile_path or options.profile),
        "samples": result.profile.samples,
        "method": recipe.method,
        "layers": list(map(dataclasses.asdict, result.layers)),
        "output_snr": result.output_snr,
    }
    origin = f"the profile {options.profile}, of " if options.profile else ""
    lines = [
        *_noise_table(result),
        f"{recipe.method} ranges from {origin}{counted(result.profile.samples, 'sample')}",
        f"wrote {' and '.join(str(path) for path in (options.output, profile_path) if path)}",
    ]
    print_report(options.json, fields, lines)
    return 0


def _checked_destinations(options: argparse.Namespace) -> Path | None:
    """Gives the place for the profile, unless a saved one is only being read."""
    from stepwell.tools.quantize.samples import sample_files

    samples = sample_files(options.calibration) if options.calibration else []
    path: Path | None = options.save_profile
    if not (path or options.profile or os.path.isdir(options.output)):
        path = options.output.with_suffix(".profile.json")
    require_writable(options, [options.output, path], inputs=[options.profile, *samples])
    return path


def _noise_table(result: "Quantized") -> list[str]:
    rows = [
        [
            printable(layer.name),
            layer.operator,
            "int8" if layer.is_quantized else "float",
            "" if layer.snr is None else f"{layer.snr:.1f}",
        ]
        for layer in result.layers
    ]
    lines = table([["layer", "operator", "type", "SNR in int8, dB"], *rows], right_aligned={3})
    return lines + [f"output {printable(n)}: SNR {r:.1f} dB" for n, r in result.output_snr.items()]
