"""Tensors whose data lie in files beside the model.

They stay there until they are needed, and are then read straight into an array. No copy of them
enters the ModelProto. ONNX's own loader is not used, since it refuses every link.
"""

import functools
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from stepwell.dialects.onnx.loading.library import subgraphs
from stepwell.runtime.errors import ModelError
from stepwell.runtime.files.beside import find_beside
from stepwell.runtime.files.lfs import refuse_lfs_pointer
from stepwell.runtime.memory import Array

_NOTE_KEY = "basepath"
# A model could carry that key itself, and so choose any file. It cannot know this.
_SEAL = secrets.token_hex(16)
_CURE = "Keep the data file in the model's folder, whole, and not as a link that leads out of it."


def note_data_files(model: onnx.ModelProto, path: Path) -> None:
    """Write on each external tensor the real path of its file, or none if that is out of bounds.

    Links are followed now, so that moving them later cannot pair the model with other weights.
    """
    find = functools.cache(functools.partial(find_beside, path))
    for tensor in _external_tensors(model):
        found = find(_location(tensor))
        tensor.external_data.add(key=_NOTE_KEY, value=_SEAL + os.fsencode(found).hex())


def data_locations(model: onnx.ModelProto) -> list[str]:
    return list(dict.fromkeys(map(_location, _external_tensors(model))))


def data_files(model: onnx.ModelProto) -> list[Path]:
    return list(map(Path, dict.fromkeys(filter(None, map(_noted, _external_tensors(model))))))


def read_external(tensor: onnx.TensorProto, label: str) -> Array:
    content = _read(tensor, label)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    try:
        if dtype.isbuiltin == 1 or dtype.itemsize > 1:
            return np.frombuffer(content, dtype).reshape(tensor.dims)
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content)
        return onnx.numpy_helper.to_array(packed)
    except ValueError as error:
        raise _unreadable(tensor, label, error) from None


def embed_external_data(model: onnx.ModelProto) -> None:
    """Make the model whole, for whatever takes it out of this process."""
    for tensor in _external_tensors(model):
        tensor.raw_data = _read(tensor, f"tensor {tensor.name!r}")
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _location(tensor: onnx.TensorProto) -> str:
    return os.fsdecode({each.key: each.value for each in tensor.external_data}.get("location", ""))


def _noted(tensor: onnx.TensorProto) -> str | None:
    notes = (entry.value for entry in tensor.external_data if entry.key == _NOTE_KEY)
    note = next((each for each in notes if str(each).startswith(_SEAL)), None)
    return note and os.fsdecode(bytes.fromhex(note.removeprefix(_SEAL)))


def _read(tensor: onnx.TensorProto, label: str) -> bytes:
    if (path := _noted(tensor)) is None:
        raise ModelError(f"{label} is stored in a file beside the model. Pass the model's path.")
    try:
        if not path or os.path.realpath(path) != path:
            raise ValueError("it lies outside the model's folder")
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a file")
        with open(path, "rb") as file:
            refuse_lfs_pointer(file.peek(), path, ModelError)  # a small tensor would fit in one
            return _read_range(file, ExternalDataInfo(tensor))
    except (OSError, ValueError) as error:
        raise _unreadable(tensor, label, error) from None


def _read_range(file: BinaryIO, info: ExternalDataInfo) -> bytes:
    size, start = os.fstat(file.fileno()).st_size, info.offset or 0
    end = max(size, start) if info.length is None else start + info.length
    if end > size:
        raise ValueError(f"it has {size} bytes, and the tensor ends at {end}")
    file.seek(start)
    return file.read(end - start)


def _unreadable(tensor: onnx.TensorProto, label: str, error: Exception) -> ModelError:
    reason = str(getattr(error, "strerror", error)).rstrip(".")
    file = _noted(tensor) or _location(tensor)
    return ModelError(f"cannot read the external data of {label} from {file!r}: {reason}. {_CURE}")


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    return filter(uses_external_data, [*model.graph.initializer, *_tensors_in(nodes)])


def _tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer
            yield from _tensors_in(graph.node)
