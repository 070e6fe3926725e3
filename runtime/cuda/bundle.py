"""A GPU program as a bundle: a PTX file for each kernel, and the raw weights."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stepwell.runtime import bundle
from stepwell.runtime.bundle import Fields
from stepwell.runtime.cuda.program import CudaProgram, Kernel, Launch
from stepwell.runtime.errors import InputError, ModelError
from stepwell.runtime.feeds import input_array
from stepwell.runtime.memory import Array, round_up
from stepwell.runtime.origin import Origin
from stepwell.runtime.program import TensorSpec, Weights, fingerprint

_WEIGHTS_FILE = "model.weights"


def write_cuda_bundle(
    folder: Path,
    program: CudaProgram,
    weights: Weights,
    with_weights: bool,
    origin: Origin | None = None,
) -> None:
    left_out = frozenset() if with_weights else weights.replaceable
    table, blob = [], bytearray()
    for name, array in weights.items():
        spec = bundle.spec_fields(TensorSpec(name, array.dtype, array.shape))
        offset = None if name in left_out else len(blob)
        table.append({**spec, "replaceable": name in weights.replaceable, "offset": offset})
        if offset is not None:
            blob += array.tobytes().ljust(round_up(array.nbytes), b"\0")
    files = {f"{name}.ptx": kernel.ptx.encode() for name, kernel in program.kernels.items()}
    fields = {**program_fields(program), "weights": table, "fixed_initializers": weights.fixed}
    bundle.write_bundle(folder, fields, {**files, _WEIGHTS_FILE: bytes(blob)})


def program_fields(program: CudaProgram) -> Fields:
    """All but the PTX."""
    own = dataclasses.asdict(program)
    del own["manifest"]
    for kernel in own["kernels"].values():
        del kernel["ptx"]
    target = f"cuda:sm_{program.architecture}"
    return {"target": target, **bundle.manifest_fields(program.manifest), "cuda": own}


def program_from(fields: Fields, ptx_of: Callable[[str], str]) -> CudaProgram:
    own = fields["cuda"]
    kernels = {name: Kernel.from_fields(ptx_of(name), k) for name, k in own["kernels"].items()}
    launches = {entry: tuple(map(_launch, own[entry])) for entry in ("prepare", "main")}
    return CudaProgram(bundle.manifest_from(fields), **own | {"kernels": kernels} | launches)


def read_cuda_bundle(folder: Path, given: Mapping[str, Any] | None) -> tuple[CudaProgram, Weights]:
    """`given` supplies the weights that were left out. Unknown names are ignored."""
    fields, files = bundle.read_bundle(folder)
    if "cuda" not in fields:
        raise ModelError(
            f"{folder} is a bundle for {fields['target']}. Upgrade Stepwell to load it."
        )
    program = program_from(fields, lambda name: files[f"{name}.ptx"].decode())
    return program, _weights(folder, fields, files[_WEIGHTS_FILE], {} if given is None else given)


def _launch(fields: Fields) -> Launch:
    return Launch(fields["kernel"], tuple((block, offset) for block, offset in fields["buffers"]))


def _weights(folder: Path, fields: Fields, blob: bytes, given: Mapping[str, Any]) -> Weights:
    table, fixed = fields["weights"], fields["fixed_initializers"]
    if not isinstance(given, Mapping):
        raise InputError(
            f"weights must be a dict from names to arrays, not a {type(given).__name__}."
        )
    for entry in table:
        name, is_left_out = entry["name"], entry["offset"] is None
        if is_left_out and name not in given:
            raise InputError(
                f"{folder} was saved without its weights, and {name!r} is missing. "
                "Pass weights=, a dict from the ONNX initializers' names to arrays."
            )
        if entry["replaceable"] and not is_left_out and name in given:
            raise InputError(
                f"{folder} has its own weights. Save it with weights=False to supply others."
            )
    for name in sorted(fixed.keys() & given.keys()):
        if fingerprint(np.asarray(given[name])) != fixed[name]:
            raise InputError(
                f"{name!r} was compiled into the code with another value. Compile the model again."
            )
    arrays = {entry["name"]: _weight(entry, blob, given) for entry in table}
    return Weights(arrays, {entry["name"] for entry in table if entry["replaceable"]}, fixed)


def _weight(entry: Fields, blob: bytes, given: Mapping[str, Any]) -> Array:
    spec = bundle.spec_from(entry)
    if entry["offset"] is None:  # a copy, since the first run may come much later
        return input_array(spec, given[spec.name], "weight").copy()
    return np.ndarray(spec.shape, spec.dtype, blob, entry["offset"])
