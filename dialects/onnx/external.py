"""Tensors whose data lie in files beside the model.

They stay there until they are needed, and are then read straight into an array by ONNX's own
loader, which refuses a file outside the model's folder. No copy of them enters the ModelProto.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from stepwell.dialects.onnx.library import subgraphs
from stepwell.runtime.errors import ModelError
from stepwell.runtime.lfs import refuse_lfs_pointer
from stepwell.runtime.memory import Array

_FOLDER_KEY = "basepath"
# A model could carry that key itself, and so choose its own folder. It cannot know this.
_SEAL = secrets.token_hex(16)


def note_folder(model: onnx.ModelProto, folder: Path) -> None:
    """Write on each external tensor where its file is to be looked for."""
    for tensor in _external_tensors(model):
        tensor.external_data.add(
            key=_FOLDER_KEY, value=_SEAL + os.fsencode(folder.absolute()).hex()
        )


def read_external(tensor: onnx.TensorProto, label: str) -> Array:
    with _reading(tensor, label) as folder:
        return onnx.numpy_helper.to_array(tensor, folder)


def embed_external_data(model: onnx.ModelProto) -> None:
    """Make the model whole, for whatever takes it out of this process."""
    for tensor in _external_tensors(model):
        with _reading(tensor, f"tensor {tensor.name!r}") as folder:
            load_external_data_for_tensor(tensor, folder)


@contextlib.contextmanager
def _reading(tensor: onnx.TensorProto, label: str) -> Iterator[str]:
    notes = (entry.value for entry in tensor.external_data if entry.key == _FOLDER_KEY)
    note = next((each for each in notes if str(each).startswith(_SEAL)), None)
    if note is None:
        raise ModelError(f"{label} is stored in a file beside the model. Pass the model's path.")
    folder = os.fsdecode(bytes.fromhex(note.removeprefix(_SEAL)))
    _refuse_pointer(tensor, Path(folder))
    try:
        yield folder
    except (onnx.checker.ValidationError, OSError, ValueError, TypeError, RuntimeError) as error:
        raise ModelError(
            f"cannot read the external data of {label} from {folder}: {str(error).rstrip('.')}. "
            "Keep the data file in the model's folder, whole and not as a link."
        ) from None


def _refuse_pointer(tensor: onnx.TensorProto, folder: Path) -> None:
    """A small tensor would be read from its text. All other faults are the loader's to report."""
    for entry in (each for each in tensor.external_data if each.key == "location"):
        with contextlib.suppress(OSError, ValueError, TypeError, RuntimeError):
            path = folder / entry.value
            if path.resolve().is_relative_to(folder.resolve()) and path.is_file():
                with path.open("rb") as file:
                    refuse_lfs_pointer(file.peek(), path, ModelError)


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
