"""Write one HTML page that shows every pass, every kernel, and what became of each ONNX node."""

import argparse
from pathlib import Path

from stepwell.runtime.files.writing import replacing
from stepwell.tools.common.files import require_writable
from stepwell.tools.common.options import add_model_arguments
from stepwell.tools.common.report import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="REPORT.html")


def execute(options: argparse.Namespace) -> int:
    from stepwell.tools.common.settings import settings_from
    from stepwell.tools.inspect.page import render_page  # MLIR would slow `--help`
    from stepwell.tools.inspect.recording import record

    require_writable(options, [options.output])
    recording = record(options.model, settings_from(options))
    with replacing(options.output) as file:
        file.write(render_page(recording).encode())
    print_report(options.json, {"files": [str(options.output)]}, [f"wrote {options.output}"])
    return 0
