"""Calls a program with open extents: checks the sizes, finds the memory they need, and runs it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stepwell.runtime.cpu.caches import CacheStore, Latest, Shape
from stepwell.runtime.feeds import apart_from, check_names, input_array, output_arrays
from stepwell.runtime.memory import NOWHERE, Array, Memory, allocate, allocate_array
from stepwell.runtime.program import Manifest, TensorSpec
from stepwell.runtime.sizes import (
    ADDED_ROWS,
    COPIES_PASTS,
    NEEDS_SCRATCH,
    SCRATCH_GIVEN,
    SCRATCH_NEEDED,
    SPARE_ROWS,
    SizeTable,
    described,
)

Run = Callable[[Sequence[Memory], Sequence[Memory], Memory], int]
"""From the inputs, the outputs and the scratch, to a status."""

_MOST_PLANS = 256  # a small model would notice the time that one takes
# Pages that no run touches cost nothing, and room to spare saves beginning again.
_ROOM_FOR_COMPUTED_SIZES, _MOST_ROOM = 64 << 20, 1 << 30
_shape, _nbytes = operator.attrgetter("shape"), operator.attrgetter("nbytes")


@dataclass(frozen=True)
class Plan:
    """What follows from the shapes of a call's inputs."""

    table: Array
    shapes: list[Shape]
    """Of the outputs."""
    size: int
    """Bytes of inputs and scratch, as a measure of how long the call may take."""


@dataclass
class Call:
    plan: Plan
    inputs: list[Array]
    latest: Latest | None
    """Where the pasts are the caches of an earlier call. They may then not be contiguous."""
    scratch: Array | None = None
    """A larger one takes its place if it is too small."""


class OpenCaller:
    """Any number of threads may use it."""

    def __init__(self, manifest: Manifest, run: Run, threads: int) -> None:
        assert manifest.sizes is not None
        self._manifest, self._sizes, self._run = manifest, manifest.sizes, run
        self._table = SizeTable(manifest.sizes, manifest.fed_inputs, manifest.outputs, threads)
        self._fixed_scratch = manifest.scratch.total(threads)
        self._plans: dict[tuple[Shape, ...], Plan] = {}
        self._store = store = CacheStore(manifest)
        self._names = [spec.name for spec in manifest.outputs]
        self._other_inputs = [n for n in range(len(manifest.fed_inputs)) if n not in store.pasts]
        self._other_outputs = [n for n in range(len(self._names)) if n not in store.presents]
        self._computed = list(map(self._names.index, self._sizes.computed_outputs))

    def prepare(self, feeds: Mapping[str, Any], may_extend: bool) -> Call:
        """Checks the feeds and their sizes. No kernel runs."""
        specs = self._manifest.fed_inputs
        check_names("input", specs, feeds)
        fed = [feeds[spec.name] for spec in specs]
        latest = self._store.latest(fed) if may_extend else None
        for number in self._other_inputs if latest else range(len(fed)):
            fed[number] = input_array(specs[number], fed[number])
        if (plan := self._plans.get(shapes := tuple(map(_shape, fed)))) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[shapes] = self._new_plan(fed, shapes)
        return Call(plan, fed, latest)

    def run(self, call: Call, out: Mapping[str, Any] | None) -> dict[str, Array]:
        outputs = None
        if call.latest and call.latest.claim.acquire(blocking=False):
            try:
                outputs = self._extend(call, call.latest)
            finally:
                if outputs is None:
                    call.latest.claim.release()
        if outputs is None:
            for number in self._store.pasts if call.latest else ():
                call.inputs[number] = input_array(
                    self._manifest.inputs[number], call.inputs[number]
                )
            outputs = self._in_new_arrays(call) if out is None else self._in_given(call, out)
        return dict(zip(self._names, outputs, strict=True))

    def _new_plan(self, fed: Sequence[Array], shapes: Sequence[Shape]) -> Plan:
        manifest, table = self._manifest, self._table.new(fed, shapes)
        inputs, outputs = ([NOWHERE] * len(each) for each in (manifest.inputs, manifest.outputs))
        self._require_sound(self._run([*inputs, table], outputs, NOWHERE), fed)
        size = table.item(SCRATCH_NEEDED) + sum(map(_nbytes, fed))
        return Plan(table, self._table.shapes(table), size)

    # The three kinds of call

    def _extend(self, call: Call, latest: Latest) -> list[Array] | None:
        """None if the call takes a branch that does not extend its caches."""
        store, table = self._store, call.plan.table.copy()
        caches, copies = store.extended(latest, call.inputs, table.item(ADDED_ROWS))
        table[SPARE_ROWS], table[COPIES_PASTS] = caches.spare, copies
        inputs = _with(call.inputs, store.pasts, latest.block.regions)
        outputs = _with(self._new_outputs(call.plan), store.presents, caches.block.regions)
        status = self._execute(call, table, inputs, outputs)
        if status in self._sizes.assumptions:
            return None
        self._require_sound(status, call.inputs)
        outputs = _with(outputs, store.presents, store.arrays(caches))
        if late := [number for number in self._computed if outputs[number] is NOWHERE]:
            shapes = self._table.shapes(table)
            outputs = _with(outputs, late, [self._new_output(n, shapes) for n in late])
            self._copy_computed(call, table, outputs, late)
        return outputs

    def _in_new_arrays(self, call: Call) -> list[Array]:
        store, table, outputs = self._store, call.plan.table.copy(), self._new_outputs(call.plan)
        caches = None
        if store.presents and set(store.presents).isdisjoint(self._computed):
            caches = store.plain(call.plan.shapes)
            outputs = _with(outputs, store.presents, caches.block.regions)
        self._require_sound(self._execute(call, table, call.inputs, outputs), call.inputs)
        shapes = self._table.shapes(table) if self._computed else call.plan.shapes
        if store.presents:
            outputs = _with(outputs, store.presents, store.arrays(caches or store.plain(shapes)))
        for number in self._computed:
            if outputs[number] is NOWHERE:
                outputs[number] = self._new_output(number, shapes)
        self._copy_computed(call, table, outputs, self._computed)
        return outputs

    def _in_given(self, call: Call, out: Mapping[str, Any]) -> list[Array]:
        """The shape of a computed output can be checked only after the run."""
        given, table = out if isinstance(out, Mapping) else {}, call.plan.table.copy()
        trusted = [getattr(given.get(self._names[n]), "shape", ()) for n in self._computed]
        outputs = output_arrays(self._specs(_with(call.plan.shapes, self._computed, trusted)), out)
        inputs = [apart_from(outputs, each) for each in call.inputs]
        self._require_sound(self._execute(call, table, inputs, outputs), inputs)
        if self._computed:
            output_arrays(self._specs(self._table.shapes(table)), out)
            self._copy_computed(call, table, outputs, self._computed)
        return outputs

    # What they share

    def _execute(
        self, call: Call, table: Array, inputs: Sequence[Memory], outputs: Sequence[Memory]
    ) -> int:
        status = NEEDS_SCRATCH
        while status == NEEDS_SCRATCH:
            needed = table.item(SCRATCH_NEEDED) + self._fixed_scratch
            if call.scratch is None or call.scratch.size < needed:
                call.scratch = None  # so that the two are not held at once
                call.scratch = self._new_scratch(needed)
            table[SCRATCH_GIVEN] = call.scratch.size - self._fixed_scratch
            status = self._run([*inputs, table], outputs, call.scratch)
        return status

    def _specs(self, shapes: Sequence[Shape]) -> list[TensorSpec]:
        pairs = zip(self._manifest.outputs, shapes, strict=True)
        return [replace(spec, shape=shape) for spec, shape in pairs]

    def _new_outputs(self, plan: Plan) -> list[Any]:
        """But for the caches, and those whose sizes are computed."""
        outputs: list[Memory] = [NOWHERE] * len(self._names)
        for number in self._other_outputs:
            if number not in self._computed:
                outputs[number] = self._new_output(number, plan.shapes)
        return outputs

    def _new_output(self, number: int, shapes: Sequence[Shape]) -> Array:
        spec = self._manifest.outputs[number]
        return allocate_array(shapes[number], spec.dtype, f"output {spec.name!r}")

    def _copy_computed(
        self, call: Call, table: Array, outputs: Sequence[Array], numbers: Sequence[int]
    ) -> None:
        assert call.scratch is not None
        offsets = dict(zip(reversed(self._computed), reversed(table.tolist()), strict=False))
        for number in numbers:
            if size := (array := outputs[number]).nbytes:
                array.reshape(-1).view("u1")[:] = call.scratch[offsets[number] :][:size]

    def _new_scratch(self, needed: int) -> Array:
        spare = needed // 2 + _ROOM_FOR_COMPUTED_SIZES * self._sizes.computes_sizes
        return allocate(needed + min(spare, _MOST_ROOM), "intermediate results")

    def _require_sound(self, status: int, inputs: Sequence[Array]) -> None:
        if status > 0:
            specs = self._manifest.fed_inputs
            error = self._sizes.error_for(status)
            shapes = described(specs, inputs[: len(specs)])
            raise error(f"{self._manifest.faults[status - 1]} {shapes}".rstrip())


def _with(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """A copy, with `others` at `places`."""
    changed = list(items)
    for place, other in zip(places, others, strict=True):
        changed[place] = other
    return changed
