"""The thread pool that compiled programs carry. It needs nothing but libc's pthreads."""

import string
from importlib import resources

from stepwell.dialects.machine import CACHE_LINE, Machine

PARALLEL_FOR = "stepwell_parallel_for"

# The pool's fields, a cache line to a group, so that polling one does not disturb the others.
_FIELD_GROUPS = (
    ("epoch", "stopping"),
    ("task", "buffers", "workspace", "workspace_size", "items", "chunks", "threads"),
    ("unfinished",),
    ("sleepers", "started"),
    ("busy",),
    ("mutex",),
    ("wake",),
    ("tickets",),  # and a further line for each further thread
)


def pool_source(machine: Machine) -> str:
    """The pool as MLIR text, in the scf, arith and llvm dialects."""
    addresses = "\n".join(
        f"%{name}_at = llvm.getelementptr %pool[{line * CACHE_LINE + 8 * word}]"
        " : (!llvm.ptr) -> !llvm.ptr, i8"
        for line, group in enumerate(_FIELD_GROUPS)
        for word, name in enumerate(group)
    )
    constants = "\n".join(f"%c{n} = arith.constant {n} : i64" for n in (0, 1, CACHE_LINE))
    spin_hint = (
        'llvm.call_intrinsic "llvm.x86.sse2.pause"() : () -> ()'
        if machine.is_x86
        else "%yield = arith.constant 1 : i32\n"
        'llvm.call_intrinsic "llvm.aarch64.hint"(%yield) : (i32) -> ()'
    )
    template = resources.files(__package__).joinpath("thread_pool.mlir").read_text("utf-8")
    return string.Template(template).substitute(
        fields=f"{addresses}\n{constants}", spin_hint=spin_hint, header_lines=len(_FIELD_GROUPS)
    )
