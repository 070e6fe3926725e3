"""Reads .npy and .npz files, and never a pickle."""

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array

# What NumPy raises on a damaged file. It parses a .npy header as Python.
_DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, MemoryError)


def as_saved(array: Array) -> Array:
    """A .npy file has no name for bfloat16 or a smaller type, and holds it as plain bytes."""
    return array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array


def is_saved_form(array: Array, dtype: np.dtype[Any]) -> bool:
    return dtype.isbuiltin == 2 and array.dtype == np.dtype(f"V{dtype.itemsize}")


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array of a .npy file, or the named arrays of a .npz file."""
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            return {name: np.asarray(content[name]) for name in content.files}
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or error}. Check its path."
        ) from None
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is truncated, or is not a .npy or .npz file of numbers. "
            "Write it with numpy.save or numpy.savez."
        ) from None
