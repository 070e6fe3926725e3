"""Checks the arrays that a caller hands to a model."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array
from stepwell.runtime.program import TensorSpec

_HOST_DEVICES = (1, 3)  # DLPack's numbers for ordinary and for pinned memory


def is_on_a_device(array: Any) -> bool:
    locate = None if isinstance(array, np.ndarray) else getattr(array, "__dlpack_device__", None)
    return locate is not None and locate()[0] not in _HOST_DEVICES


def input_arrays(specs: Sequence[TensorSpec], feeds: Mapping[str, Any]) -> list[Array]:
    """The feeds in graph order, each contiguous, aligned and in native byte order."""
    check_names("input", specs, feeds)
    return [input_array(spec, feeds[spec.name]) for spec in specs]


def output_arrays(specs: Sequence[TensorSpec], out: Mapping[str, Any]) -> list[Array]:
    """The caller's output arrays in graph order. Kernels write them, so none is converted."""
    check_names("output", specs, out)
    arrays: list[Array] = []
    for spec in specs:
        array = out[spec.name]
        if problem := _unfit_output(spec, array, arrays):
            raise InputError(f"out[{spec.name!r}] {problem}.")
        arrays.append(array)
    return arrays


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `operator.itemgetter`, but it gives a tuple for any number of keys."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return lambda items: tuple([items[key] for key in keys])


def apart_from(outputs: Sequence[Array], array: Array) -> Array:
    """`array`, or a copy of it where writing `outputs` would change it."""
    return array.copy() if _overlaps(array, outputs) else array


def _unfit_output(spec: TensorSpec, array: Any, earlier: Sequence[Array]) -> str | None:
    if not isinstance(array, np.ndarray):
        return f"is a {type(array).__name__}. Pass a NumPy array, {spec}"
    if array.dtype != spec.dtype or array.shape != spec.shape:
        return f"is {array.dtype}{list(array.shape)}. Pass {spec}"
    if not array.flags.carray:
        return "must be writable, aligned and C-contiguous. Make it with numpy.empty"
    if _overlaps(array, earlier):
        return "overlaps another output. Give each its own array"
    return None


def _overlaps(array: Array, others: Sequence[Array]) -> bool:
    return any(map(np.may_share_memory, itertools.repeat(array), others))


def check_names(role: str, specs: Sequence[TensorSpec], given: Mapping[str, Any]) -> None:
    if not isinstance(given, Mapping):
        problem = f"{role}s must be a dict from names to arrays, not a {type(given).__name__}"
    elif len(given) == len(specs) and all(spec.name in given for spec in specs):
        return
    elif unknown := [name for name in given if all(name != spec.name for spec in specs)]:
        problem = f"the model has no {role} named {', '.join(map(repr, unknown))}"
    else:
        missing = [spec.name for spec in specs if spec.name not in given]
        problem = f"no array was given for {role} {', '.join(map(repr, missing))}"
    expected = ", ".join(f"{spec.name!r} ({spec})" for spec in specs) or "none"
    raise InputError(f"{problem}. The model's {role}s are: {expected}.")


def input_array(spec: TensorSpec, feed: Any, role: str = "input") -> Array:
    if type(feed) is np.ndarray and feed.dtype is spec.dtype and fits(feed.shape, spec.shape):
        return feed if feed.flags.c_contiguous and feed.flags.aligned else feed.copy()
    if is_on_a_device(feed):
        raise InputError(f"{role} {spec.name!r} is on a device. Copy it to the host's memory.")
    try:
        array = np.asarray(feed)
    except (TypeError, ValueError) as error:
        raise InputError(f"{role} {spec.name!r} is not an array ({error}). Pass {spec}.") from None
    if array.dtype != spec.dtype and _is_saved_form(array, spec.dtype):
        array = array.view(spec.dtype)
    if array.dtype != spec.dtype and not np.can_cast(array.dtype, spec.dtype, "equiv"):
        raise InputError(
            f"{role} {spec.name!r} has type {array.dtype}, but the model takes {spec.dtype}. "
            f"Convert it with .astype('{spec.dtype}')."
        )
    if spec.is_open and not fits(array.shape, spec.shape):
        raise InputError(
            f"{role} {spec.name!r} has shape {list(array.shape)}, but the model takes {spec}. "
            "Reshape it, or compile for its shape with shapes=."
        )
    if array.shape != spec.shape and not spec.is_open:
        raise InputError(
            f"{role} {spec.name!r} has shape {list(array.shape)}, but the model was compiled for "
            f"{list(spec.shape)}. Reshape it, or compile for its shape with shapes= or --shape."
        )
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, spec.dtype, order="C")


def fits(shape: tuple[int, ...], declared: tuple[Any, ...]) -> bool:
    for extent, wanted in zip(shape, declared, strict=False):
        if extent != wanted and not isinstance(wanted, str):
            return False
    return len(shape) == len(declared)


def _is_saved_form(array: Array, dtype: np.dtype[Any]) -> bool:
    return dtype.isbuiltin == 2 and array.dtype == np.dtype(f"V{dtype.itemsize}")
