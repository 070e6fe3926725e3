"""Writes the command's files. A write that fails leaves the old file as it was."""

import contextlib
import os
import secrets
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stepwell.runtime.array_files import as_saved
from stepwell.runtime.errors import UsageError
from stepwell.runtime.memory import Array


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """A .npz file. `numpy.savez` would take an array named "file" for its own argument."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, as_saved(array), allow_pickle=False)


def require_writable(path: Path, sources: Iterable[Path]) -> None:
    """Refuse a bad destination before the work is done, not after."""
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Give the name of a file to write.")
    if not os.path.isdir(path.parent):
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}. Create it first.")
    if os.path.exists(path) and any(os.path.exists(s) and path.samefile(s) for s in sources):
        raise UsageError(f"writing {path} would overwrite an input. Choose another name.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete."""
    try:
        if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        final = path.resolve()
        partial = final.with_name(f".stepwell-{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as file:
                yield file
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        raise UsageError(f"cannot write {path}: {reason}. Choose another place.") from None
