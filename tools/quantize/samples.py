"""Calibration data: read one sample at a time, and checked against the model's inputs."""

import os
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from stepwell.dialects.onnx.loading.signature import Signature
from stepwell.dialects.onnx.loading.tensor_files import read_tensors
from stepwell.runtime.errors import InputError
from stepwell.runtime.files.writing import real_path
from stepwell.runtime.memory import Array

Calibration: TypeAlias = str | os.PathLike[str] | Iterable[Any]

_SUFFIXES = (".npy", ".npz", ".pb")


@dataclass(frozen=True)
class Sample:
    label: str
    """Its file, or its place in the iterable."""
    feeds: dict[str, Array]


class Reservoir:
    """An even draw of a few samples from any number, the same on every run."""

    def __init__(self, size: int) -> None:
        self.kept: list[Sample] = []
        self._size, self._seen, self._random = size, 0, random.Random(0)

    def offer(self, sample: Sample) -> Sample:
        self._seen += 1
        place = len(self.kept) if self._seen <= self._size else self._random.randrange(self._seen)
        if place < self._size:  # copied, since a generator may fill the same array again
            copy = Sample(sample.label, {name: a.copy() for name, a in sample.feeds.items()})
            self.kept[place : place + 1] = [copy]
        return sample


def read_samples(
    calibration: Calibration, signature: Signature, files: list[Path]
) -> Iterator[Sample]:
    """Each file that is read is added to `files`."""
    number = 0
    for number, entry in enumerate(_entries(calibration), 1):
        if isinstance(entry, str | os.PathLike):
            files.append(real_path(entry))
            names = [spec.name for spec in signature.inputs]
            yield _checked(str(entry), read_tensors(Path(entry), names), signature)
        else:
            yield _checked(f"sample {number}", entry, signature)
    if not number:
        raise InputError("the calibration data hold no samples. Give at least one.")


def sample_files(path: Path) -> list[Path]:
    """With those of subfolders, and without hidden ones, such as the ._NAME that macOS adds."""
    if not os.path.isdir(path):
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise InputError(
            f"{path} holds no samples. Save each as a .npy file, or as a .npz file whose arrays "
            "are named after the model's inputs."
        )
    return files


def _entries(calibration: Calibration) -> Iterable[Any]:
    if isinstance(calibration, str | os.PathLike):
        return sample_files(Path(calibration))
    if isinstance(calibration, Mapping):
        return [calibration]
    try:
        return iter(calibration)
    except TypeError:
        raise InputError(
            f"a {type(calibration).__name__} is not calibration data. Pass a folder, or an "
            "iterable of arrays or of dicts from input names to arrays."
        ) from None


def _checked(label: str, content: Any, signature: Signature) -> Sample:
    try:
        _, feeds = signature.read(_named(content, [spec.name for spec in signature.inputs]))
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    for name, array in feeds.items():
        if name in signature.defaults:
            raise InputError(f"{label}: {name!r} is a weight, and is not calibrated. Leave it out.")
        if np.any(array != array):
            raise InputError(f"{label}: input {name!r} holds NaN. Mend or remove the sample.")
    return Sample(label, feeds)


def _named(content: Any, names: list[str]) -> Mapping[str, Any]:
    """A lone array is for a model's only input, whatever `numpy.savez` called it."""
    if isinstance(content, Mapping):
        is_lone = len(content) == len(names) == 1
        return dict(zip(names, content.values(), strict=True)) if is_lone else content
    if len(names) != 1:
        raise InputError(
            f"it is one array, but the model's inputs are {', '.join(map(repr, names)) or 'none'}. "
            "Make each sample a .npz file or a dict, with those names."
        )
    return {names[0]: content}
