"""`load`: from a saved bundle to a model, with neither MLIR nor onnx."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepwell.runtime.bundle import Bundle, read_bundle
from stepwell.runtime.cpu.bundle import read_cpu_program, read_cpu_weights
from stepwell.runtime.cpu.model import CpuModel
from stepwell.runtime.cpu.pool import available_threads, require_thread_count
from stepwell.runtime.cuda.bundle import read_cuda_program
from stepwell.runtime.cuda.model import CudaModel
from stepwell.runtime.errors import ModelError
from stepwell.runtime.model import Model
from stepwell.runtime.program import Program
from stepwell.runtime.stacks import with_ample_stack
from stepwell.runtime.weights_file import read_raw_weights


@with_ample_stack
def load(
    folder: str | os.PathLike[str],
    weights: Mapping[str, Any] | None = None,
    device: int = 0,
    threads: int | None = None,
    seed: int | None = None,
) -> Model:
    """Open what `model.save` wrote. `weights` supplies those that it left out, by ONNX name.

    `threads` defaults to as many as the model was compiled for, or as this machine has if fewer.
    `seed` is for random operators, in place of any that the model was saved with.
    """
    if not isinstance(folder, str | os.PathLike):
        raise ModelError(f"a {type(folder).__name__} is not a bundle. Pass its folder's path.")
    model = model_of(read_bundle(Path(folder)), weights, device, threads)
    if seed is not None:
        model.reseed(seed)
    return model


def model_of(
    bundle: Bundle,
    weights: Mapping[str, Any] | None = None,
    device: int = 0,
    threads: int | None = None,
    program: Program | None = None,
) -> Model:
    """`program` takes the place of a CPU bundle's own."""
    given = {} if weights is None else weights
    model: Model
    if "cuda" in bundle.fields:
        model = CudaModel(read_cuda_program(bundle), read_raw_weights(bundle, given), device)
    elif "cpu" in bundle.fields:
        program = program or read_cpu_program(bundle)
        if program.cpu.obstacle:
            raise program.cpu.refusal()
        usual = min(program.threads, available_threads())
        count = usual if threads is None else require_thread_count(threads)
        model = CpuModel(
            program, read_cpu_weights(bundle, given), count if program.is_parallel else 1
        )
    else:
        raise ModelError(
            f"{bundle.folder} is a bundle for {bundle.fields['target']}. Upgrade Stepwell."
        )
    model.origin = bundle.origin
    model.reseed(bundle.fields.get("random_seed"))
    return model
