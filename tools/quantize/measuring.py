"""Runs the model on samples: for its tensors' values, and for the noise that int8 adds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell.pipelines.common.progress import activity
from stepwell.pipelines.compiler import compile_with
from stepwell.pipelines.driver.settings import Settings
from stepwell.runtime.errors import InputError
from stepwell.runtime.memory import Array
from stepwell.runtime.model import Model
from stepwell.runtime.process.exits import stop_if_exiting
from stepwell.tools.quantize.bias_correction import is_correctable
from stepwell.tools.quantize.float_graph import FloatGraph
from stepwell.tools.quantize.histogram import Histogram
from stepwell.tools.quantize.plan import QuantizedOp, quantised_tensors
from stepwell.tools.quantize.samples import Sample
from stepwell.tools.quantize.writer import Writer

_HIGHEST_RATIO = 200.0  # decibels, for no noise at all


@dataclass
class _Energies:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, exact: Array, noisy: Array) -> None:
        finite = np.isfinite(exact) & np.isfinite(noisy)
        wide = exact[finite].astype(np.float64)
        self.signal += float(np.square(wide).sum())
        self.noise += float(np.square(wide - noisy[finite]).sum())

    @property
    def decibels(self) -> float:
        if not self.noise or not self.signal:
            return -_HIGHEST_RATIO if self.noise else _HIGHEST_RATIO
        return min(10 * math.log10(self.signal / self.noise), _HIGHEST_RATIO)


def observe(
    graph: FloatGraph, ops: Sequence[QuantizedOp], samples: Iterable[Sample], settings: Settings
) -> tuple[int, dict[str, Histogram], dict[str, Array]]:
    """How many samples there were, what each tensor held, and the means of channels."""
    model, count, tensors = None, 0, quantised_tensors(ops)
    histograms = {name: Histogram() for name in tensors}
    sums = {op.operands[0]: np.zeros(1) for op in ops if is_correctable(op.node)}
    sizes = dict.fromkeys(sums, 0)
    with activity() as say:
        for count, sample in enumerate(samples, 1):  # a bad first sample costs no compilation
            model = model or compile_with(graph.model(graph.nodes, watched=tensors), settings)
            say(f"calibrating on sample {count}")
            values = _run(model, sample)
            for name, histogram in histograms.items():
                if not np.isfinite(values[name]).all():
                    raise InputError(
                        f"{sample.label}: tensor {name!r} reaches NaN or infinity, which has no "
                        "range. Mend or remove the sample."
                    )
                histogram.add(values[name])
            for name in sums:
                channels = np.moveaxis(values[name], 1, 0)
                sums[name] = sums[name] + channels.sum(tuple(range(1, channels.ndim)), np.float64)
                sizes[name] += channels[0].size
    return count, histograms, {name: sums[name] / max(sizes[name], 1) for name in sums}


def layer_ratios(
    writer: Writer,
    ops: Sequence[QuantizedOp],
    samples: Sequence[Sample],
    settings: Settings,
) -> tuple[dict[str, float], list[dict[str, Array]]]:
    """Each layer's signal-to-noise ratio, and the float model's outputs.

    A quantised twin of each layer reads the float model's tensor, so that the noise is the
    layer's own and none is inherited.
    """
    graph, pairs = writer.graph, []
    for op in (each for each in ops if each.is_layer):
        exact = (op.results or op.node.output)[0]
        writer.add_op(op, [twin := writer.names.fresh(f"{exact}_twin")])
        pairs.append((op.node.name, exact, twin, _Energies()))
    watched = [name for _, exact, twin, _ in pairs for name in (exact, twin)]
    source = graph.model([*graph.nodes, *writer.nodes], writer.constants, watched)
    model, outputs = compile_with(source, settings), []
    for sample in samples:
        values = _run(model, sample)
        for _, exact, twin, energies in pairs:
            energies.add(values[exact], values[twin])
        outputs.append({name: values[name] for name in graph.outputs})
    return {layer: energies.decibels for layer, _, _, energies in pairs}, outputs


def output_ratios(
    model: Model, samples: Sequence[Sample], expected: Sequence[Mapping[str, Array]]
) -> dict[str, float]:
    """Of the float outputs. One whose shape depends on its values may have none."""
    found: dict[str, _Energies] = {}
    for sample, exact in zip(samples, expected, strict=True):
        for name, noisy in _run(model, sample).items():
            if noisy.dtype.kind == "f" and noisy.shape == exact[name].shape:
                found.setdefault(name, _Energies()).add(exact[name], noisy)
    return {name: energies.decibels for name, energies in found.items()}


def _run(model: Model, sample: Sample) -> dict[str, Array]:
    stop_if_exiting()
    try:
        return model.run(sample.feeds)
    except InputError as error:
        raise InputError(f"{sample.label}: {error}") from None
