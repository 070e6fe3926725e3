"""Memory for the outputs that extend inputs, as key-value caches do.

The caches of one call share a block. When the next call is fed just those arrays, the caller is
generating: they move to a block with rows to spare, and later calls write only their new rows. The
arrays over such a block share its memory, so they are read-only. Only the latest are ever extended,
and only once. Every other call copies, and so no array that a caller holds can change.
"""

import itertools
import math
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from stepwell.runtime.feeds import fits
from stepwell.runtime.memory import Array, Region, address_of, allocate, round_up
from stepwell.runtime.program import Manifest

Shape: TypeAlias = tuple[int, ...]

# Small pages would make spare rows free, but their faults cost more than copying does.
_LEAST_SPARE, _SPARE_SHARE = 32, 8
_form = operator.attrgetter("dtype", "shape", "strides")


@dataclass(frozen=True)
class _Kind:
    """Caches of one type and shape. They are stacked, so that one slice makes all their arrays."""

    first: int
    """Its place among all the caches, which are in the order of their kinds."""
    count: int
    dtype: np.dtype[Any]
    axis: int

    def longer(self, shape: Shape, rows: int) -> Shape:
        return (*shape[: self.axis], shape[self.axis] + rows, *shape[self.axis + 1 :])

    def size(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Block:
    """It holds no array, so its memory goes with the last one that the caller drops."""

    memory: "weakref.ref[Array]"
    capacities: list[Shape]
    """For each kind."""
    regions: list[Region]
    """For each cache."""


@dataclass(frozen=True)
class Caches:
    """One call's."""

    block: Block
    memory: Array
    shapes: list[Shape]
    spare: int


@dataclass(frozen=True)
class Latest:
    """The arrays that were last returned over a block."""

    block: Block
    spare: int
    arrays: "list[weakref.ref[Array]]"
    forms: list[tuple[Any, ...]]
    claim: threading.Lock = field(default_factory=threading.Lock)
    """The one call that extends them takes it, and gives it back only if it fails."""


class CacheStore:
    """Any number of threads may use it. A forked child has its own copy of each block."""

    def __init__(self, manifest: Manifest) -> None:
        assert manifest.sizes is not None
        kinds = defaultdict[tuple[Any, ...], list[tuple[int, int]]](list)
        for past, present, axis in manifest.sizes.appends:
            spec = manifest.fed_inputs[past]
            kinds[spec.dtype, axis, spec.shape, manifest.outputs[present].shape].append(
                (past, present)
            )
        self.pasts: list[int] = []
        """The number of each cache's input."""
        self.presents: list[int] = []
        self._kinds = []
        for (dtype, axis, *_), members in kinds.items():
            self._kinds.append(_Kind(len(self.pasts), len(members), dtype, axis))
            self.pasts += [past for past, _ in members]
            self.presents += [present for _, present in members]
        self._declared = [manifest.fed_inputs[self.pasts[k.first]].shape for k in self._kinds]
        self._latest: dict[int, Latest] = {}  # by the address of the first array

    def latest(self, feeds: Sequence[Any]) -> Latest | None:
        """If the pasts among `feeds` are the last arrays of one block, whatever object each is."""
        pasts = [feeds[number] for number in self.pasts]
        if not self._latest or set(map(type, pasts)) != {np.ndarray}:
            return None
        found = self._latest.get(address_of(pasts[0]))
        if found is None or list(map(_form, pasts)) != found.forms:
            return None
        is_same = all(map(operator.is_, pasts, map(operator.call, found.arrays)))
        regions = zip(pasts, found.block.regions, strict=True)
        return found if is_same or all(address_of(a) == r.address for a, r in regions) else None

    def plain(self, outputs: Sequence[Shape]) -> Caches:
        """Contiguous ones. `outputs` has the shapes of all the model's outputs."""
        return self._new([outputs[self.presents[kind.first]] for kind in self._kinds], 0)

    def extended(self, latest: Latest, feeds: Sequence[Array], rows: int) -> tuple[Caches, bool]:
        """Room for `rows` more, and whether the call has yet to copy the pasts there."""
        pasts = [feeds[number] for number in self.pasts]
        shapes = [kind.longer(pasts[kind.first].shape, rows) for kind in self._kinds]
        memory = latest.block.memory()
        assert memory is not None  # the feeds hold it
        if rows < latest.spare:  # a row is always left, since none to spare means contiguous
            return Caches(latest.block, memory, shapes, latest.spare - rows), False
        shortest = min(shape[kind.axis] for kind, shape in zip(self._kinds, shapes, strict=True))
        caches = self._new(shapes, _LEAST_SPARE + shortest // _SPARE_SHARE)
        if latest.spare:  # the program reads only contiguous inputs
            old = [pasts[kind.first].shape for kind in self._kinds]
            sources = self._stacks(latest.block, memory, old)
            targets = self._stacks(caches.block, caches.memory, old)
            for source, target in zip(sources, targets, strict=True):
                target[...] = source
        return caches, not latest.spare

    def arrays(self, caches: Caches) -> list[Array]:
        """Once the call has succeeded. They become the latest of their block."""
        memory = caches.memory
        if caches.spare:
            memory = np.frombuffer(memory.data.toreadonly(), np.uint8)
        stacks = self._stacks(caches.block, memory, caches.shapes)
        arrays = [each for stack in stacks for each in stack]
        if all(stack.size for stack in stacks) and self._suit_inputs(caches.shapes):
            forms = [f for k in self._kinds for f in [_form(arrays[k.first])] * k.count]
            latest = Latest(caches.block, caches.spare, list(map(weakref.ref, arrays)), forms)
            self._latest[caches.block.regions[0].address] = latest
        return arrays

    def _suit_inputs(self, shapes: Sequence[Shape]) -> bool:
        """A branch that does not extend them may yield any shape."""
        return all(map(fits, shapes, self._declared))

    def _new(self, shapes: list[Shape], spare: int) -> Caches:
        capacities = [k.longer(shape, spare) for k, shape in zip(self._kinds, shapes, strict=True)]
        pairs = zip(self._kinds, capacities, strict=True)
        sizes = [size for kind, shape in pairs for size in [kind.size(shape)] * kind.count]
        offsets = list(itertools.accumulate(map(round_up, sizes), initial=0))
        whole = allocate(offsets[-1], "the outputs that extend inputs")
        # NumPy makes a view hold the first array over a buffer, and no view between them.
        memory, start, latest = np.frombuffer(whole.data, np.uint8), address_of(whole), self._latest
        regions = [Region(start + at, size) for at, size in zip(offsets, sizes, strict=False)]
        alive = weakref.ref(memory, lambda _: latest.pop(start, None))
        return Caches(Block(alive, capacities, regions), memory, shapes, spare)

    def _stacks(self, block: Block, memory: Array, shapes: Sequence[Shape]) -> list[Array]:
        stacks = []
        for kind, capacity, shape in zip(self._kinds, block.capacities, shapes, strict=True):
            first, step, strides = block.regions[kind.first], kind.dtype.itemsize, []
            for extent in reversed(capacity):
                strides.append(step)
                step *= max(1, extent)
            offset, apart = first.address - block.regions[0].address, round_up(first.size)
            stacks.append(
                np.ndarray(
                    (kind.count, *shape), kind.dtype, memory, offset, (apart, *strides[::-1])
                )
            )
        return stacks
