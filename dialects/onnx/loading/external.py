"""Tensors whose data lie in files beside the model, or were left in the model's own file.

They stay there until they are needed, and are then read straight into an array. No copy of them
enters the ModelProto. ONNX's own loader is not used, since it refuses every link.
"""

import functools
import itertools
import json
import math
import os
import secrets
import stat
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from stepwell.dialects.builtin import DType
from stepwell.dialects.ir.formats import bit_width
from stepwell.dialects.onnx.loading.library import subgraphs
from stepwell.runtime.deferred import Deferred
from stepwell.runtime.errors import ModelError
from stepwell.runtime.files.beside import find_beside
from stepwell.runtime.files.held import Held
from stepwell.runtime.files.lfs import refuse_lfs_pointer
from stepwell.runtime.memory import Array

LEAST_DEFERRED = 1 << 14  # bytes

_NOTE_KEY = "basepath"
# A model could carry that key itself, and so choose any file. It cannot know this.
_SEAL = secrets.token_hex(16)
_CURE = "Keep the data file in the model's folder, whole, and not as a link that leads out of it."

_held, _numbers = weakref.WeakValueDictionary[int, Held](), itertools.count()


def note_data_files(model: onnx.ModelProto, path: Path) -> None:
    """Write on each external tensor the real path of its file, or none if that is out of bounds.

    Links are followed now, so that moving them later cannot pair the model with other weights.
    """

    @functools.cache
    def find(location: str) -> dict[str, Any]:
        return {"path": (found := find_beside(path, location)), "stamp": _stamp(found)}

    for tensor in _tensors_beside(model):
        _note(tensor, find(_location(tensor)))


def note_held(tensor: onnx.TensorProto, content: Held, offset: int, length: int) -> None:
    _held[number := next(_numbers)] = content
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))
    _note(tensor, {"held": number})


def held_contents(model: onnx.ModelProto) -> set[Held]:
    """What must be kept, if the model is to read its weights."""
    notes = map(_noted, model.graph.initializer)
    return {_held[note["held"]] for note in notes if "held" in note}


def data_locations(model: onnx.ModelProto) -> list[str]:
    return list(dict.fromkeys(map(_location, _tensors_beside(model))))


def data_files(model: onnx.ModelProto) -> list[Path]:
    paths = (_noted(tensor).get("path") for tensor in _tensors_beside(model))
    return list(map(Path, dict.fromkeys(filter(None, paths))))


def read_external(tensor: onnx.TensorProto, label: str) -> Array:
    content = _Data(tensor, label).read()
    try:
        return _unpacked(content, tensor.data_type, tuple(tensor.dims))
    except ValueError as error:
        if "held" in _noted(tensor):
            raise
        raise _unreadable(tensor, label, error) from None


def defer_external(tensor: onnx.TensorProto, dtype: DType, label: str) -> Deferred | None:
    """None for one that is small, or is not plainly whole."""
    size = _bytes_of(math.prod(tensor.dims), dtype)
    lengths = [each.value for each in tensor.external_data if each.key == "length"]
    if size < LEAST_DEFERRED or lengths != [str(size)]:
        return None
    (data := _Data(tensor, label)).read(0, 1)  # a fault shows before the wait for the compiler
    element_type = tensor.data_type

    def read(start: int, stop: int) -> Array:
        first = start - start % 8  # which begins a byte, in a packed type too
        content = data.read(_bytes_of(first, dtype), _bytes_of(stop - first, dtype))
        return _unpacked(content, element_type, (stop - first,))[start - first :]

    return Deferred(dtype, tuple(tensor.dims), read)


def embed_external_data(model: onnx.ModelProto) -> None:
    """Make the model whole, for whatever takes it out of this process."""
    _embed(_external_tensors(model))


def embed_data_files(model: onnx.ModelProto) -> None:
    _embed(_tensors_beside(model))


class _Data:
    """Those of one tensor. It keeps no part of the model, which may be large."""

    def __init__(self, tensor: onnx.TensorProto, label: str) -> None:
        self._tensor, self._label = onnx.TensorProto(external_data=tensor.external_data), label
        if not (note := _noted(tensor)):
            raise ModelError(
                f"{label} is stored in a file beside the model. Pass the model's path."
            )
        self._note, self._content = note, _held[note["held"]] if "held" in note else None

    def read(self, skipped: int = 0, size: int | None = None) -> Array:
        try:
            info = ExternalDataInfo(self._tensor)
            if self._content:
                size = info.length or 0 if size is None else size
                return self._content.read((info.offset or 0) + skipped, size)
            return np.frombuffer(self._read_file(info, skipped, size), np.uint8)
        except (OSError, ValueError) as error:
            raise _unreadable(self._tensor, self._label, error) from None

    def _read_file(self, info: ExternalDataInfo, skipped: int, size: int | None) -> bytes:
        if not (path := self._note["path"]) or os.path.realpath(path) != path:
            raise ValueError("it lies outside the model's folder")
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a file")
        with open(path, "rb") as file:
            refuse_lfs_pointer(file.peek(), path, ModelError)  # a small tensor would fit in one
            content = _read_range(file, info, skipped, size)
            if _stamp(file.fileno()) != self._note["stamp"]:
                raise ModelError(
                    f"the model's external data have changed since Stepwell began to read {path}. "
                    "Compile it again."
                )
        return content


def _read_range(file: BinaryIO, info: ExternalDataInfo, skipped: int, wanted: int | None) -> bytes:
    size, start = os.fstat(file.fileno()).st_size, info.offset or 0
    end = max(size, start) if info.length is None else start + info.length
    if end > size:
        raise ValueError(f"it has {size} bytes, and the tensor ends at {end}")
    file.seek(start + skipped)
    return file.read(end - start if wanted is None else wanted)


def _stamp(file: str | int) -> list[int] | None:
    """No write leaves it as it was."""
    try:
        facts = os.stat(file)
    except OSError:
        return None
    return [facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]


def _unpacked(content: Array, element_type: int, shape: tuple[int, ...]) -> Array:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if bit_width(dtype) >= 8:
        return content.view(dtype).reshape(shape)
    packed = onnx.TensorProto(data_type=element_type, dims=shape, raw_data=content.tobytes())
    return onnx.numpy_helper.to_array(packed)


def _bytes_of(count: int, dtype: DType) -> int:
    return (count * bit_width(dtype) + 7) // 8


def _embed(tensors: Iterable[onnx.TensorProto]) -> None:
    for tensor in tensors:
        tensor.raw_data = _Data(tensor, f"tensor {tensor.name!r}").read().tobytes()
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _location(tensor: onnx.TensorProto) -> str:
    return os.fsdecode({each.key: each.value for each in tensor.external_data}.get("location", ""))


def _note(tensor: onnx.TensorProto, facts: dict[str, Any]) -> None:
    tensor.external_data.add(key=_NOTE_KEY, value=_SEAL + json.dumps(facts))


def _noted(tensor: onnx.TensorProto) -> dict[str, Any]:
    notes = (entry.value for entry in tensor.external_data if entry.key == _NOTE_KEY)
    note = next((each for each in notes if str(each).startswith(_SEAL)), "{}")
    return dict(json.loads(note.removeprefix(_SEAL)))


def _unreadable(tensor: onnx.TensorProto, label: str, error: Exception) -> ModelError:
    reason = str(getattr(error, "strerror", error)).rstrip(".")
    file = _noted(tensor).get("path") or _location(tensor)
    return ModelError(f"cannot read the external data of {label} from {file!r}: {reason}. {_CURE}")


def _tensors_beside(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for tensor in _external_tensors(model) if "held" not in _noted(tensor))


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
