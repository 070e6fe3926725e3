"""Writes the files of a bundle that are for C. No C compiler is needed."""

from collections.abc import Iterator, Sequence

from stepwell.runtime.bundles.bundle import EXAMPLE
from stepwell.runtime.c.header import example, header
from stepwell.runtime.c.interface import (
    Interface,
    array_constant,
    c_shape,
    filled,
    row,
    string_constant,
)
from stepwell.runtime.llvm import archive
from stepwell.runtime.llvm.codegen import Effort, machine_code
from stepwell.runtime.program import RANDOM_KEY, TensorSpec

_STATUS_TEXTS = {
    "OK": "success",
    "ERROR_ARGUMENT": "an argument is null, misaligned or out of range",
    "ERROR_PROCESSOR": "this processor lacks features that the model was compiled for",
    "ERROR_WEIGHTS": "the weights are truncated, altered, or another bundle's",
    "ERROR_RESOURCES": "there is not enough memory, or there are too many threads",
    "NEEDS_SCRATCH": "the scratch is smaller than the plan's scratch_size",
    "ERROR_DRIVER": "the CUDA driver reported a failure",
    "unknown": "an unknown status",
}


def library_files(interface: Interface, objects: Sequence[bytes]) -> dict[str, bytes]:
    """The libraries hold `objects`, and then one for the interface."""
    name, triple = interface.name, interface.triple
    # For the architecture's oldest CPU, since this is the code that turns one away.
    own = machine_code(_common_code(interface) + interface.code, triple, "", "", Effort.LOOPS)
    files = {
        f"lib{name}.a": archive.archived([*objects, own]),
        f"lib{name}.so": archive.shared_library([*objects, own], triple, f"lib{name}.so"),
        f"{name}.h": header(interface).encode(),
        EXAMPLE: example(interface).encode(),
    }
    return {file_name: content for file_name, content in files.items() if content is not None}


def _common_code(interface: Interface) -> str:
    manifest = interface.manifest
    faults = [string_constant(f"fault.{n}", text) for n, text in enumerate(manifest.faults)]
    constants = [
        string_constant("name", interface.name),
        string_constant("target", interface.target),
        *_table("inputs", manifest.fed_inputs, interface),
        *_table("outputs", manifest.outputs, interface),
        *(string_constant(f"text.{name}", text) for name, text in _STATUS_TEXTS.items()),
        *faults,
        array_constant("faults", "ptr", [f"@fault.{n}" for n in range(len(faults))]),
    ]
    return filled(
        "common.ll",
        **vars(interface),
        name=interface.name,
        constants="\n".join(constants),
        input_count=len(manifest.fed_inputs),
        key_place=(*manifest.inputs, RANDOM_KEY).index(RANDOM_KEY),
        seeding=_seeding(interface),
        output_count=len(manifest.outputs),
        fault_count=len(faults),
        scratch_size=interface.serial_scratch,
        seed=interface.seed,
        words=interface.weights_size // 8 - 1,
    )


def _seeding(interface: Interface) -> str:
    """Defines @take_key. A model that draws nothing keeps no count, and asks the system nothing."""
    if not interface.manifest.is_random:
        return "define private i1 @take_key(ptr %key) { ret i1 true }"
    seed = interface.random_seed
    return filled("seeding.ll", random_seed=seed or 0, is_seeded=int(seed is not None))


def _table(symbol: str, specs: Sequence[TensorSpec], interface: Interface) -> Iterator[str]:
    rows = []
    for number, spec in enumerate(specs):
        own = f"{symbol}.{number}"
        yield string_constant(f"{own}.name", spec.name)
        yield string_constant(f"{own}.dtype", spec.dtype.name)
        yield array_constant(f"{own}.shape", "i64", c_shape(spec))
        size = 0 if spec.is_open else spec.size
        numbers = len(spec.shape), spec.dtype.itemsize, size, interface.alignment_of(spec)
        rows.append(row(f"@{own}.name", f"@{own}.dtype", f"@{own}.shape", *numbers))
    yield array_constant(symbol, "%tensor", rows)
