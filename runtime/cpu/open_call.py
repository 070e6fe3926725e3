"""Calls a program with open extents: checks the sizes, finds the memory they need, and runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepwell.runtime.feeds import apart_from, output_arrays
from stepwell.runtime.memory import Array, allocate, allocate_array
from stepwell.runtime.program import Manifest, TensorSpec
from stepwell.runtime.sizes import (
    NEEDS_SCRATCH,
    SCRATCH_GIVEN,
    SCRATCH_NEEDED,
    described,
)

Run = Callable[[Sequence[Array], Sequence[Array], Array], int]
"""From the inputs, the outputs and the scratch, to a status."""

_MOST_PLANS = 256  # a small model would notice the time that one takes
_NOTHING = np.zeros(1, np.uint8)  # for an array that is not touched
# Pages that no run touches cost nothing, and room to spare saves beginning again.
_ROOM_FOR_COMPUTED_SIZES, _MOST_ROOM = 64 << 20, 1 << 30


@dataclass(frozen=True)
class Plan:
    """What follows from the shapes of a call's inputs."""

    table: Array
    outputs: list[TensorSpec]
    size: int
    """Bytes of inputs and scratch, as a measure of how long the call may take."""


class OpenCaller:
    """Any number of threads may use it."""

    def __init__(self, manifest: Manifest, run: Run, threads: int) -> None:
        assert manifest.sizes is not None
        self._manifest, self._sizes, self._run = manifest, manifest.sizes, run
        self._threads, self._fixed_scratch = threads, manifest.scratch.total(threads)
        self._plans: dict[tuple[tuple[int, ...], ...], Plan] = {}

    def plan(self, fed: Sequence[Array]) -> Plan:
        """Checks their sizes. No kernel runs."""
        shapes = tuple([each.shape for each in fed])
        if (plan := self._plans.get(shapes)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[shapes] = self._new_plan(fed)
        return plan

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Array],
        out: Mapping[str, Any] | None,
        scratch: Array | None,
    ) -> tuple[dict[str, Array], Array]:
        """The outputs, and `scratch` or the larger one that took its place."""
        table, outputs = plan.table.copy(), self._outputs(plan.outputs, out)
        if out is not None:
            inputs = [apart_from(outputs, each) for each in inputs]
        status = NEEDS_SCRATCH
        while scratch is None or status == NEEDS_SCRATCH:
            needed = table.item(SCRATCH_NEEDED) + self._fixed_scratch
            if scratch is None or scratch.size < needed:
                scratch = None  # so that the two are not held at once
                scratch = self._new_scratch(needed)
            table[SCRATCH_GIVEN] = scratch.size - self._fixed_scratch
            status = self._run([*inputs, table], outputs, scratch)
        self._require_sound(status, inputs)
        results = {spec.name: each for spec, each in zip(plan.outputs, outputs, strict=True)}
        if self._sizes.computed_outputs:
            results |= self._computed_outputs(table, scratch, out)
        return results, scratch

    def _new_plan(self, fed: Sequence[Array]) -> Plan:
        manifest = self._manifest
        table = self._sizes.table(manifest.fed_inputs, fed, manifest.outputs, self._threads)
        inputs, outputs = ([_NOTHING] * len(each) for each in (manifest.inputs, manifest.outputs))
        self._require_sound(self._run([*inputs, table], outputs, _NOTHING), fed)
        size = table.item(SCRATCH_NEEDED) + sum(each.nbytes for each in fed)
        return Plan(table, self._specs(table), size)

    def _specs(self, table: Array) -> list[TensorSpec]:
        outputs = self._manifest.outputs
        pairs = zip(outputs, self._sizes.shapes(table, outputs), strict=True)
        return [TensorSpec(each.name, each.dtype, shape) for each, shape in pairs]

    def _outputs(self, specs: list[TensorSpec], out: Mapping[str, Any] | None) -> list[Array]:
        """The shape of a computed one can be checked only after the run."""
        computed = self._sizes.computed_outputs
        if out is None:
            return [_NOTHING if each.name in computed else _new_output(each) for each in specs]
        given = out if isinstance(out, Mapping) else {}
        shapes = {name: getattr(given.get(name), "shape", ()) for name in computed}
        return output_arrays([replace(o, shape=shapes.get(o.name, o.shape)) for o in specs], out)

    def _computed_outputs(
        self, table: Array, scratch: Array, out: Mapping[str, Any] | None
    ) -> dict[str, Array]:
        specs, names = self._specs(table), self._sizes.computed_outputs
        if out is not None:
            output_arrays(specs, out)
        offsets, results = dict(zip(names, table[-len(names) :].tolist(), strict=True)), {}
        for spec in (each for each in specs if each.name in offsets):
            array = results[spec.name] = out[spec.name] if out else _new_output(spec)
            array.reshape(-1).view(np.uint8)[:] = scratch[offsets[spec.name] :][: spec.size]
        return results

    def _new_scratch(self, needed: int) -> Array:
        spare = needed // 2 + _ROOM_FOR_COMPUTED_SIZES * self._sizes.computes_sizes
        return allocate(needed + min(spare, _MOST_ROOM), "intermediate results")

    def _require_sound(self, status: int, inputs: Sequence[Array]) -> None:
        if status > 0:
            specs = self._manifest.fed_inputs
            error = self._sizes.error_for(status)
            shapes = described(specs, inputs[: len(specs)])
            raise error(f"{self._manifest.faults[status - 1]} {shapes}".rstrip())


def _new_output(spec: TensorSpec) -> Array:
    return allocate_array(spec.shape, spec.dtype, f"output {spec.name!r}")
