"""Prepares weights on this machine, for code that only another can run."""

from dataclasses import replace

from mlir import ir

from stepwell.dialects.ir import func
from stepwell.dialects.ir.func import Function
from stepwell.pipelines.backends.cpu.objects import build_program
from stepwell.pipelines.backends.cpu.targets import machine_for
from stepwell.pipelines.backends.units import entry_module
from stepwell.pipelines.manager.pipeline import Pipeline
from stepwell.runtime.cpu.executable import Executable, PreparedWeights
from stepwell.runtime.program import Weights


def prepare_here(planned: ir.Module, pipeline: Pipeline, weights: Weights) -> PreparedWeights:
    """The layout of the blob is in the IR already, so any CPU's code for @prepare gives it."""
    module, machine = _without_main(planned), machine_for("cpu", None)
    machine.attach_to(module)
    program = build_program(module, replace(pipeline, instruments=()))
    return Executable(program, machine.threads if program.is_parallel else 1).prepare(weights)


def _without_main(planned: ir.Module) -> ir.Module:
    """A copy whose @main does nothing, and that has only the kernels of @prepare."""
    module = entry_module(planned)
    main = func.functions(module)[func.MAIN]
    types, roles = [value.type for value in main.arguments], main.argument_roles
    main.op.erase()
    Function.create(module, func.MAIN, types).finish([], roles)
    called = {func.callee(op) for entry in func.entry_points(module) for op in entry.calls}
    for kernel in func.kernels(module):
        if kernel.name not in called:
            kernel.op.erase()
    return module
