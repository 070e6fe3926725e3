"""Compiles the segments of a model as calls need them."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

from stepwell.dialects.builtin import new_context
from stepwell.dialects.device import Gpu
from stepwell.dialects.onnx.open_graph import OpenGraph
from stepwell.dialects.onnx.segments import Boundary, import_segment
from stepwell.pipelines.compilation import Compilation, Settings, watched
from stepwell.pipelines.segment_cache import Segment, SegmentCache
from stepwell.pipelines.shared_weights import SharedWeights
from stepwell.pipelines.targets import require_runnable
from stepwell.runtime.entries import enters_compiler
from stepwell.runtime.exits import is_in_the_compiler
from stepwell.runtime.forks import forks_deferred


class Specializer:
    """Any number of threads may use it. One compiles at a time, and holds up no cached call."""

    def __init__(self, graph: OpenGraph, settings: Settings) -> None:
        self.target = settings.described()
        self._graph, self._device = graph, settings.device
        self._pipeline = settings.pipeline_for(self.target)
        gpu = settings.device if isinstance(self.target, Gpu) else None
        self._weights = SharedWeights(graph.initializers, gpu)
        self._cache, self._lock = SegmentCache(), threading.Lock()

    def segment(
        self, place: int, start: Boundary, arrays: Mapping[str, Any]
    ) -> tuple[Segment, bool]:
        """The program that follows `place` others in a run, and whether it had to be compiled."""
        if found := self._cache.find(start, arrays):
            return found, False
        # A finalizer may call from within the very compilation that holds the lock.
        turn = contextlib.nullcontext() if is_in_the_compiler() else self._lock
        return self._in_turn(turn, place, start, arrays)

    @enters_compiler
    def _in_turn(
        self,
        turn: contextlib.AbstractContextManager[Any],
        place: int,
        start: Boundary,
        arrays: Mapping[str, Any],
    ) -> tuple[Segment, bool]:
        with forks_deferred(), turn:
            if found := self._cache.find(start, arrays):
                return found, False
            return self._compile(place, start, arrays), True

    def _compile(self, place: int, start: Boundary, arrays: Mapping[str, Any]) -> Segment:
        require_runnable(self.target)
        with new_context():
            imported = import_segment(self._graph, start, arrays)
            self.target.attach_to(imported.module)
            compilation = Compilation(
                imported.module, self._pipeline, lambda: imported.weights, self._device
            )
            with watched(self._pipeline):
                segment = Segment(place, *self._weights.build(compilation), imported.end)
        self._cache.add(start, imported.assumed, segment)
        return segment
