"""One call of a program with open extents: its sizes, the memory that they need, and its run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepwell.runtime.errors import InputError
from stepwell.runtime.feeds import apart_from, output_arrays
from stepwell.runtime.memory import Array, allocate, allocate_array
from stepwell.runtime.program import Manifest, TensorSpec
from stepwell.runtime.sizes import (
    NEEDS_SCRATCH,
    SCRATCH_GIVEN,
    SCRATCH_NEEDED,
    UnmetAssumptionError,
    described,
)

Run = Callable[[Sequence[Array], Sequence[Array], Array], int]
"""From the inputs, the outputs and the scratch, to a status."""

_NOTHING = np.empty(0, np.uint8)
# Pages that no run touches cost nothing, and room to spare saves beginning again.
_ROOM_FOR_COMPUTED_SIZES = 64 << 20


class OpenCall:
    def __init__(self, manifest: Manifest, run: Run, threads: int, fed: Sequence[Array]) -> None:
        """Checks the sizes of the `fed` arrays. No kernel runs."""
        assert manifest.sizes is not None
        self._manifest, self._sizes, self._run, self._fed = manifest, manifest.sizes, run, fed
        self._fixed_scratch = manifest.scratch.total(threads)
        self._table = self._sizes.table(manifest.fed_inputs, fed, manifest.outputs, threads)
        inputs, outputs = ([_NOTHING] * len(each) for each in (manifest.inputs, manifest.outputs))
        self._require_sound(run([*inputs, self._table], outputs, _NOTHING))

    @property
    def scratch_size(self) -> int:
        return int(self._table[SCRATCH_NEEDED]) + self._fixed_scratch

    def run(
        self, inputs: Sequence[Array], out: Mapping[str, Any] | None, scratch: Array | None
    ) -> tuple[dict[str, Array], Array]:
        """The outputs, and `scratch` or the larger one that took its place."""
        outputs = self._outputs(out)
        if out is not None:
            inputs = [apart_from(outputs, each) for each in inputs]
        status = NEEDS_SCRATCH
        while scratch is None or status == NEEDS_SCRATCH:
            if scratch is None or scratch.size < self.scratch_size:
                scratch = None  # so that the two are not held at once
                scratch = self._new_scratch()
            self._table[SCRATCH_GIVEN] = scratch.size - self._fixed_scratch
            status = self._run([*inputs, self._table], outputs, scratch)
        self._require_sound(status)
        results = {
            spec.name: each for spec, each in zip(self._manifest.outputs, outputs, strict=True)
        }
        if self._sizes.computed_outputs:
            results |= self._computed_outputs(scratch, out)
        return results, scratch

    def _specs(self) -> list[TensorSpec]:
        outputs = self._manifest.outputs
        shapes = self._sizes.shapes(self._table, outputs)
        return [
            TensorSpec(o.name, o.dtype, shape) for o, shape in zip(outputs, shapes, strict=True)
        ]

    def _outputs(self, out: Mapping[str, Any] | None) -> list[Array]:
        specs, computed = self._specs(), self._sizes.computed_outputs
        if out is None:
            return [
                _NOTHING
                if o.name in computed
                else allocate_array(o.shape, o.dtype, f"output {o.name!r}")
                for o in specs
            ]
        given = out if isinstance(out, Mapping) else {}
        likely = [
            TensorSpec(o.name, o.dtype, getattr(given.get(o.name), "shape", ()))
            if o.name in computed
            else o
            for o in specs
        ]
        return output_arrays(likely, out)

    def _computed_outputs(self, scratch: Array, out: Mapping[str, Any] | None) -> dict[str, Array]:
        specs, names = self._specs(), self._sizes.computed_outputs
        if out is not None:
            output_arrays(specs, out)
        offsets, results = dict(zip(names, self._table[-len(names) :].tolist(), strict=True)), {}
        for spec in (each for each in specs if each.name in offsets):
            purpose = f"output {spec.name!r}"
            array = out[spec.name] if out else allocate_array(spec.shape, spec.dtype, purpose)
            array.reshape(-1).view(np.uint8)[:] = scratch[offsets[spec.name] :][: spec.size]
            results[spec.name] = array
        return results

    def _new_scratch(self) -> Array:
        spare = self.scratch_size // 2 + _ROOM_FOR_COMPUTED_SIZES * self._sizes.computes_sizes
        return allocate(self.scratch_size + min(spare, 1 << 30), "intermediate results")

    def _require_sound(self, status: int) -> None:
        if status > 0:
            error = UnmetAssumptionError if status in self._sizes.assumptions else InputError
            shapes = described(self._manifest.fed_inputs, self._fed)
            raise error(f"{self._manifest.faults[status - 1]} {shapes}".rstrip())
