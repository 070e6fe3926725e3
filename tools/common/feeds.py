"""A model's inputs on the command line: read from files, or drawn at random."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from stepwell.dialects.ir.formats import working_dtype
from stepwell.dialects.onnx.loading.tensor_files import read_tensors
from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array, allocate_array
from stepwell.runtime.program import TensorSpec

Source = tuple[str | None, Path]
"""The input that a file is for, if the user named one, and the file."""


def parse_source(text: str, names: Sequence[str]) -> Source:
    """Both a name and a path may hold an equals sign, so the model's own names are tried first."""
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, Path(text.removeprefix(f"{name}=")).expanduser()
    name, equals, path = text.partition("=")
    return (name, Path(path)) if equals and not Path(text).exists() else (None, Path(text))


def read_feeds(sources: Iterable[Source], names: Sequence[str]) -> dict[str, Array]:
    feeds: dict[str, Array] = {}
    for source in sources:
        for name, array in _named_arrays(*source, names).items():
            if name not in names:
                raise InputError(
                    f"the model has no input named {name!r}. Its inputs are: {_listed(names)}. "
                    "Pass each as --input NAME=FILE."
                )
            if name in feeds:
                raise InputError(f"input {name!r} is given twice. Keep one.")
            feeds[name] = array
    return feeds


def random_feeds(specs: Iterable[TensorSpec], seed: int, largest: int = 9) -> dict[str, Array]:
    """Floats are standard normal, and integers run from 1 to `largest`."""
    generator, feeds = np.random.default_rng(seed), {}
    for spec in specs:
        array = feeds[spec.name] = allocate_array(spec.shape, spec.dtype, f"input {spec.name!r}")
        if working_dtype(spec.dtype).kind == "f":
            array[...] = generator.standard_normal(spec.shape, working_dtype(spec.dtype))
        else:
            low, high = (0, 1) if spec.dtype.kind == "b" else (1, largest)
            array[...] = generator.integers(low, high, spec.shape, np.int8, endpoint=True)
    return feeds


def _named_arrays(name: str | None, path: Path, names: Sequence[str]) -> Mapping[str, Array]:
    content = read_tensors(path, names)
    if not isinstance(content, dict):
        if name is None and len(names) != 1:
            raise InputError(
                f"say which input {path} is for, as --input NAME=FILE. "
                f"The model's inputs are: {_listed(names)}."
            )
        return {name or names[0]: content}
    if not content:
        raise InputError(f"{path} holds no arrays. Write it with numpy.savez.")
    if name is None:
        return content
    if name not in content and len(content) > 1:
        raise InputError(
            f"{path} has no array named {name!r}, only {_listed(content)}. Rename one."
        )
    return {name: content.get(name, next(iter(content.values())))}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
