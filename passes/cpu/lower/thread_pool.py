"""The thread pool that compiled programs carry. It needs nothing but libc's pthreads."""

import string
from importlib import resources

from stepwell.dialects.targets.machine import CACHE_LINE, Machine

PARALLEL_FOR = "stepwell_parallel_for"

# The pool's fields, a cache line to a group, so that polling one does not disturb the others.
_FIELD_GROUPS = (
    ("epoch", "stopping"),
    ("task", "buffers", "workspace", "workspace_size", "items", "chunks", "threads", "floats"),
    ("unfinished",),
    ("sleepers", "started"),
    ("busy",),
    ("mutex",),
    ("wake",),
    ("tickets",),  # and a further line for each further thread
)
# `floats` holds the control register that says how floats round, and whether tiny ones are flushed.
_X86 = {
    "spin_hint": 'llvm.call_intrinsic "llvm.x86.sse2.pause"() : () -> ()',
    "note_floats": 'llvm.call_intrinsic "llvm.x86.sse.stmxcsr"(%floats_at) : (!ptr) -> ()',
    "adopt_floats": 'llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"(%floats_at) : (!ptr) -> ()',
}
_AARCH64 = {
    "spin_hint": """%yield = arith.constant 1 : i32
        llvm.call_intrinsic "llvm.aarch64.hint"(%yield) : (i32) -> ()""",
    "note_floats": """%floats = llvm.call_intrinsic "llvm.aarch64.get.fpcr"() : () -> i64
        llvm.store %floats, %floats_at : i64, !ptr""",
    "adopt_floats": """%floats = llvm.load %floats_at : !ptr -> i64
        llvm.call_intrinsic "llvm.aarch64.set.fpcr"(%floats) : (i64) -> ()""",
}


def pool_source(machine: Machine) -> str:
    """The pool as MLIR text, in the scf, arith and llvm dialects."""
    addresses = "\n".join(
        f"%{name}_at = llvm.getelementptr %pool[{line * CACHE_LINE + 8 * word}]"
        " : (!llvm.ptr) -> !llvm.ptr, i8"
        for line, group in enumerate(_FIELD_GROUPS)
        for word, name in enumerate(group)
    )
    constants = "\n".join(f"%c{n} = arith.constant {n} : i64" for n in (0, 1, CACHE_LINE))
    own = _X86 if machine.is_x86 else _AARCH64
    template = resources.files(__package__).joinpath("thread_pool.mlir").read_text("utf-8")
    return string.Template(template).substitute(
        own, fields=f"{addresses}\n{constants}", header_lines=len(_FIELD_GROUPS)
    )
