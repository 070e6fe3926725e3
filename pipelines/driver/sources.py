"""The files that a model is read from, which nothing made of it may overwrite."""

import os
from pathlib import Path

import onnx

from stepwell.dialects.onnx.loading.external import data_files
from stepwell.dialects.onnx.loading.models import Source, load_model
from stepwell.pipelines.manager import saved_ir
from stepwell.runtime.files.writing import real_path


def model_files(source: Source, loaded: onnx.ModelProto | None = None) -> tuple[Path, ...]:
    """Their real paths: its own, and those of its weights. `loaded` spares reading it again."""
    paths = [Path(source)] if isinstance(source, str | os.PathLike) else []
    if saved_ir.is_saved_ir(source):
        paths.append(saved_ir.weights_path(paths[0]))
    elif loaded is not None:
        paths += data_files(loaded)
    elif all(map(os.path.isfile, paths)):  # a pipe can be read only once
        paths += data_files(load_model(source))
    return tuple(map(real_path, paths))
