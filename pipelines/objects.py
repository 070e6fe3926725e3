"""Compiles a planned module: one object for each kernel, in parallel and through the cache."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from mlir import ir

from stepwell.dialects import func
from stepwell.dialects.builtin import operations
from stepwell.dialects.machine import Machine
from stepwell.passes.base import Pass, run_passes
from stepwell.passes.cpu.make_tasks import Launch
from stepwell.passes.cpu.thread_pool import pool_source
from stepwell.pipelines.cache import CompiledObject, ObjectCache, cache_key
from stepwell.pipelines.codegen import Effort, generate, translate
from stepwell.pipelines.levels import TO_LLVM, Pipeline
from stepwell.pipelines.manifest import read_manifest
from stepwell.pipelines.progress import progress_bar
from stepwell.pipelines.units import kernel_module, unit_text
from stepwell.runtime.cpu.pool import available_threads
from stepwell.runtime.program import Program

# Characters of LLVM IR past which optimising plain loops costs more time than it is likely to save.
_LONGEST_OPTIMIZED = 300_000
_NO_LAUNCH = Launch(items=1, workspace=0)


@dataclass(frozen=True)
class Unit:
    """What becomes one object file: a kernel, the entry points or the thread pool."""

    name: str
    text: str
    """The unit's IR without locations, which is what the cache knows it by."""
    new_module: Callable[[], ir.Module]
    passes: Sequence[Pass]

    def lower(self) -> ir.Module:
        module = self.new_module()
        run_passes(self.passes, module)
        return module


def units(module: ir.Module, pipeline: Pipeline) -> Iterator[Unit]:
    """Each kernel, then the entry points, then the pool."""
    machine = Machine.of(module)
    for kernel in func.kernels(module):
        passes = (*pipeline.schedule, *pipeline.lower)
        yield Unit(kernel.name, unit_text(kernel), partial(kernel_module, kernel, machine), passes)
    text = "".join(map(unit_text, func.entry_points(module)))
    yield Unit("entry points", text, lambda: _copy(module), pipeline.lower_entries)
    pool = pool_source(machine)
    yield Unit("thread pool", pool, lambda: ir.Module.parse(pool), [TO_LLVM])


def build_program(module: ir.Module, pipeline: Pipeline) -> Program:
    """MLIR works on this thread, one unit ahead of LLVM, which works on all of them."""
    machine, cache, listed = Machine.of(module), ObjectCache(), list(units(module, pipeline))
    workers = ThreadPoolExecutor(available_threads(), "stepwell-llvm")
    try:
        with progress_bar(len(listed), "compiling kernels") as advance:
            jobs = {}
            for unit in listed:
                jobs[unit.name] = _start(unit, machine, cache, workers)
                jobs[unit.name].add_done_callback(lambda _: advance())
            compiled = {name: job.result() for name, job in jobs.items()}
    finally:
        workers.shutdown(cancel_futures=True)
    *objects, pool_object = (each.code for each in compiled.values())
    manifest = read_manifest(
        module, {name: Launch(**each.launch) for name, each in compiled.items()}
    )
    return Program(manifest, tuple(objects), pool_object)


def effort_for(lowered: ir.Module, llvm_ir: str) -> Effort:
    ops = operations(lowered.body)
    if any(func.SCHEDULE in op.attributes for op in ops):
        return Effort.SCHEDULED
    is_kernel = any(Launch.of(op) for op in ops)
    return Effort.LOOPS if is_kernel and len(llvm_ir) <= _LONGEST_OPTIMIZED else Effort.NONE


def _start(
    unit: Unit, machine: Machine, cache: ObjectCache, workers: ThreadPoolExecutor
) -> Future[CompiledObject]:
    key = cache_key(unit.text, machine, *unit.passes)
    if cached := cache.get(key):
        return workers.submit(lambda: cached)
    lowered = unit.lower()
    launch = next(filter(None, map(Launch.of, operations(lowered.body))), _NO_LAUNCH)
    llvm_ir = translate(lowered)
    effort = effort_for(lowered, llvm_ir)

    def finish() -> CompiledObject:
        entry = CompiledObject(generate(llvm_ir, machine, effort), vars(launch))
        cache.put(key, entry)
        return entry

    return workers.submit(finish)


def _copy(module: ir.Module) -> ir.Module:
    copy = ir.Module.create()
    for op in operations(module.body):
        op.clone(ir.InsertionPoint(copy.body))
    return copy
