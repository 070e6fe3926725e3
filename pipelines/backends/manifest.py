"""Reads what a caller must know about a program off its planned entry points."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from mlir import ir

from stepwell.dialects.ir import func
from stepwell.dialects.ir.func import Function
from stepwell.runtime.program import Manifest, ScratchSize, TensorSpec


class Launch(Protocol):
    @property
    def items(self) -> int:
        """More than 1 where threads share the kernel."""

    @property
    def workspace(self) -> int:
        """The bytes that each thread needs."""


def read_manifest(module: ir.Module, launches: Mapping[str, Launch] | None = None) -> Manifest:
    """`launches` is for a target whose kernels take a workspace."""
    functions = func.functions(module)
    main, prepare = functions[func.MAIN], functions.get(func.PREPARE)
    raw = [role[func.WEIGHT] for role in prepare.argument_roles[1:-1]] if prepare else []
    return Manifest(
        inputs=_specs(main, func.INPUT),
        outputs=_specs(main, func.OUTPUT),
        weights_size=main.arguments[0].type.shape[0],
        copied_weights={w["name"]: w["offset"] for w in main.argument_roles[0][func.COPIED]},
        prepare_inputs=tuple(raw),
        prepare_scratch=_scratch(prepare, launches) if prepare else None,
        scratch=_scratch(main, launches),
        faults=tuple(fault for role in main.result_roles for fault in role[func.FAULTS]),
    )


def _specs(main: Function, kind: str) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(role[kind], np.dtype(role[func.DTYPE]), role[func.SHAPE])
        for role in main.argument_roles
        if kind in role
    )


def _scratch(function: Function, launches: Mapping[str, Launch] | None) -> ScratchSize:
    used = [launches[func.callee(op)] for op in function.calls] if launches else []
    return ScratchSize(
        arena=function.arguments[-1].type.shape[0],
        serial_workspace=max((each.workspace for each in used), default=0),
        thread_workspace=max((each.workspace for each in used if each.items > 1), default=0),
    )
