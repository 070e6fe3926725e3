"""Reads .npy and .npz files, and never a pickle."""

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array

# What NumPy raises on a damaged file. It parses a .npy header as Python.
_DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, MemoryError)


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
