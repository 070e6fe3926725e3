"""What every compiled model offers, whatever its target."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from stepwell.runtime.errors import UsageError
from stepwell.runtime.origin import Origin
from stepwell.runtime.program import Manifest, TensorSpec


class Model(ABC):
    """What `stepwell.compile` returns. Any number of threads may call `run` at once."""

    origin = Origin()

    def __init__(self, manifest: Manifest, threads: int = 1) -> None:
        self._manifest, self._threads = manifest, threads

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input, in graph order."""
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output, in graph order."""
        return self._manifest.outputs

    @property
    def threads(self) -> int:
        """How many CPU threads a run uses at most, the caller's included."""
        return self._threads

    @property
    def processor(self) -> str:
        """What it runs on, in words."""
        return f"{self._threads} thread{'s' * (self._threads != 1)}"

    @property
    def precision(self) -> str:
        """fp32, tf32 or fp16."""
        return "fp32"

    @abstractmethod
    def run(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Compute the outputs, in new arrays or in those of `out`. Feeds are never written."""

    def save(
        self, folder: str | os.PathLike[str], weights: bool = True, name: str | None = None
    ) -> None:
        """Write a bundle, for a C program or for `stepwell.load`. `name` is its name in C."""
        raise UsageError("this kind of model cannot be saved. Keep the ONNX file.")
