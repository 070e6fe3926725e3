"""Reads the files that people keep inputs in: NumPy's, and the .pb tensors of ONNX's test data."""

from collections.abc import Container
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from stepwell.dialects.onnx.loading.types import to_array
from stepwell.runtime.errors import InputError, ModelError
from stepwell.runtime.files.array_files import read_arrays, reading
from stepwell.runtime.memory import Array


def read_tensors(path: Path, names: Container[str]) -> Array | dict[str, Array]:
    """As `read_arrays`. A .pb tensor keeps its name only if that is one of `names`."""
    if path.suffix.lower() != ".pb":
        return read_arrays(path)
    with reading(path) as file:
        content = file.read()
    try:
        tensor = onnx.TensorProto.FromString(content)
        array = to_array(tensor, str(path))
    except (DecodeError, ModelError):
        raise InputError(
            f"{path} is truncated, or is not an ONNX tensor that holds its own data. "
            "Write it with onnx.save_tensor."
        ) from None
    return {tensor.name: array} if tensor.name in names else array
