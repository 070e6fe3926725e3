"""`load`: from a saved bundle to a model, with neither MLIR nor onnx."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepwell.runtime.cuda.bundle import read_cuda_bundle
from stepwell.runtime.cuda.model import CudaModel
from stepwell.runtime.errors import ModelError
from stepwell.runtime.model import Model


def load(
    folder: str | os.PathLike[str], weights: Mapping[str, Any] | None = None, device: int = 0
) -> Model:
    """Open what `model.save` wrote. `weights` supplies those that it left out, by ONNX name."""
    if not isinstance(folder, str | os.PathLike):
        raise ModelError(f"a {type(folder).__name__} is not a bundle. Pass its folder's path.")
    return CudaModel(*read_cuda_bundle(Path(folder), weights), device)
