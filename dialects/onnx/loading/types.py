"""ONNX's element types and constant tensors, as NumPy's."""

import numpy as np
import onnx

from stepwell.dialects.builtin import DType
from stepwell.dialects.extents import is_open
from stepwell.dialects.ir.formats import WORKING_DTYPES
from stepwell.dialects.ir.tensor import Tensor
from stepwell.dialects.onnx.loading.external import defer_external, read_external
from stepwell.dialects.onnx.loading.limits import require_addressable
from stepwell.runtime.deferred import Stored
from stepwell.runtime.errors import ModelError, UnsupportedError
from stepwell.runtime.memory import Array

ORDINARY_DTYPES: tuple[DType, ...] = tuple(
    map(np.dtype, ["f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])
)
SUPPORTED_DTYPES = (*ORDINARY_DTYPES, *WORKING_DTYPES)
_SUPPORTED: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in SUPPORTED_DTYPES
}


def to_dtype(element_type: int, label: str) -> DType:
    if element_type in _SUPPORTED:
        return _SUPPORTED[element_type]
    if not element_type or element_type not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{label} has no valid element type. Export the model again.")
    raise UnsupportedError(
        f"{label} has type {onnx.TensorProto.DataType.Name(element_type).lower()}. Stepwell "
        "compiles floats, integers and bool only: export the model in those."
    )


def schema_type(dtype: DType) -> str:
    """How operator schemas spell a tensor of `dtype`."""
    element_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})"


def type_proto(tensor: Tensor) -> onnx.TypeProto:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
    shape = [repr(extent) if is_open(extent) else extent for extent in tensor.shape]
    return onnx.helper.make_tensor_type_proto(element_type, shape)


def to_stored(tensor: onnx.TensorProto, label: str) -> Stored:
    """As `to_array`, but a large tensor that is in a file stays there."""
    if onnx.external_data_helper.uses_external_data(tensor) and min(tensor.dims, default=0) > 0:
        require_addressable(tuple(tensor.dims), label)
        if deferred := defer_external(tensor, to_dtype(tensor.data_type, label), label):
            return deferred
    return to_array(tensor, label)


def to_array(tensor: onnx.TensorProto, label: str) -> Array:
    to_dtype(tensor.data_type, label)
    require_addressable(tuple(tensor.dims), label)
    try:
        if any(extent < 0 for extent in tensor.dims):
            raise ValueError("an extent is negative")
        if onnx.external_data_helper.uses_external_data(tensor):
            return read_external(tensor, label)
        return onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(
            f"the data of {label} do not fit its shape {list(tensor.dims)} ({error}). "
            "Export the model again."
        ) from None
