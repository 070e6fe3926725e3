"""Compiles the segments of a model as calls need them, and keeps the latest."""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepwell.dialects.builtin import new_context
from stepwell.dialects.device import Gpu
from stepwell.dialects.onnx.open_graph import OpenGraph
from stepwell.dialects.onnx.segments import Boundary, import_segment
from stepwell.pipelines.compilation import Compilation, Settings, watched
from stepwell.pipelines.shared_weights import SharedWeights
from stepwell.pipelines.targets import require_runnable
from stepwell.runtime.feeds import input_array
from stepwell.runtime.memory import Array
from stepwell.runtime.model import Model
from stepwell.runtime.program import TensorSpec

# How many programs are kept for each segment of a run. Small ones get more places: what follows a
# detector's suppression has a program for each number of boxes.
ALWAYS_KEPT, MOST_KEPT = 16, 256
_BYTES_FOR_MORE = 64 << 20


@dataclass(frozen=True, eq=False)
class Segment:
    """A static program for a part of the graph, and what it was specialised to."""

    start: Boundary
    assumed: Mapping[TensorSpec, bytes]
    """The values of the inputs that decide shapes."""
    end: Boundary | None
    model: Model
    shared: Mapping[str, Array]
    """The weights that the model takes as inputs."""

    @functools.cached_property
    def size(self) -> int:
        """Bytes of scratch and weights, shared ones included."""
        manifest, shared = self.model._manifest, sum(a.nbytes for a in self.shared.values())
        return manifest.scratch.total(self.model.threads) + manifest.weights_size + shared

    def suits(self, start: Boundary, arrays: Mapping[str, Any]) -> bool:
        return start.key == self.start.key and all(
            input_array(spec, arrays[spec.name]).tobytes() == value
            for spec, value in self.assumed.items()
        )

    def run(self, arrays: Mapping[str, Any], out: Any, **options: Any) -> dict[str, Any]:
        given = {**arrays, **self.shared}
        return self.model.run({s.name: given[s.name] for s in self.model.inputs}, out, **options)


class Specializer:
    """Any number of threads may use it. One compiles at a time, and holds up no cached call."""

    def __init__(self, graph: OpenGraph, settings: Settings) -> None:
        self.target = settings.described()
        require_runnable(self.target)
        self._graph, self._device = graph, settings.device
        self._pipeline = settings.pipeline_for(self.target)
        self._weights = SharedWeights(graph.initializers)
        # By the segment's place in a run, so that a long run does not evict its own start.
        self._kept: defaultdict[int, list[Segment]] = defaultdict(list)
        self._kept_lock, self._compiler_lock = threading.Lock(), threading.Lock()

    def segment(
        self, number: int, start: Boundary, arrays: Mapping[str, Any]
    ) -> tuple[Segment, bool]:
        """The program for the `number`th segment of a run, and whether it had to be compiled."""
        if found := self._find(number, start, arrays):
            return found, False
        with self._compiler_lock:
            if found := self._find(number, start, arrays):
                return found, False
            segment = self._compile(start, arrays)
            with self._kept_lock:
                self._kept[number] = _trimmed([segment, *self._kept[number]])
        return segment, True

    def _find(self, number: int, start: Boundary, arrays: Mapping[str, Any]) -> Segment | None:
        with self._kept_lock:
            kept = self._kept[number]
            for age, segment in enumerate(kept):
                if segment.suits(start, arrays):
                    kept.insert(0, kept.pop(age))
                    return segment
        return None

    def _compile(self, start: Boundary, arrays: Mapping[str, Any]) -> Segment:
        with new_context():
            imported = import_segment(self._graph, start, arrays)
            self.target.attach_to(imported.module)
            compilation = Compilation(
                imported.module, self._pipeline, lambda: imported.weights, self._device
            )
            with watched(self._pipeline):
                model, shared = self._build(compilation)
        assumed = {
            spec: imported.assumed[spec.name].tobytes()
            for spec in start.inputs
            if spec.name in imported.assumed
        }
        return Segment(start, assumed, imported.end, model, shared)

    def _build(self, compilation: Compilation) -> tuple[Model, dict[str, Array]]:
        if isinstance(self.target, Gpu):  # whose inputs would be uploaded in every run
            return compilation.build(), {}
        return self._weights.build(compilation)


def _trimmed(latest_first: list[Segment]) -> list[Segment]:
    totals = itertools.accumulate(segment.size for segment in latest_first)
    fitting = sum(total <= _BYTES_FOR_MORE for total in totals)
    return latest_first[: min(max(ALWAYS_KEPT, fitting), MOST_KEPT)]
