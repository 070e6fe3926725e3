"""A bundle's C source. A name from the model reaches it only as part of an identifier."""

import re
from collections.abc import Iterator, Sequence

from stepwell.runtime.c.interface import Interface, filled
from stepwell.runtime.program import TensorSpec

_LONGEST_LABEL = 60


def header(interface: Interface) -> str:
    manifest, scratch = interface.manifest, interface.manifest.scratch
    values = _names(interface) | {
        **vars(interface),
        "scratch_size": interface.serial_scratch,
        "arena": scratch.arena,
        "thread_workspace": scratch.thread_workspace,
    }
    tensors = [
        *_macros("INPUT", manifest.fed_inputs, interface),
        *_macros("OUTPUT", manifest.outputs, interface),
    ]
    own = filled(f"{interface.kind}.h", **values)
    return filled("common.h", **values, tensors="\n".join(tensors), declarations=own)


def example(interface: Interface) -> str:
    names = _names(interface)
    session = filled(f"{interface.kind}.c", **names)
    return filled("common.c", **names, libraries=interface.libraries, session=session)


def _names(interface: Interface) -> dict[str, object]:
    return {"name": interface.name, "NAME": interface.name.upper()}


def _macros(side: str, specs: Sequence[TensorSpec], interface: Interface) -> Iterator[str]:
    prefix, labels = interface.name.upper(), set[str]()
    yield f"#define {prefix}_{side}_COUNT {len(specs)}\n"
    for number, spec in enumerate(specs):
        label = "_".join(re.findall(r"[A-Za-z0-9]+", spec.name[:_LONGEST_LABEL])) or str(number)
        while label in labels:
            label += f"_{number}"
        labels.add(label)
        own = f"#define {prefix}_{side}_{number}"
        yield f"/* {spec} */"
        yield f"#define {prefix}_INDEX_OF_{side}_{label} {number}"
        yield f"{own}_RANK {len(spec.shape)}"
        yield f"{own}_SHAPE {{{', '.join(map(str, spec.shape or [1]))}}}"
        yield f"{own}_SIZE {spec.size}u"
        yield f"{own}_ALIGNMENT {interface.alignment_of(spec)}u\n"
