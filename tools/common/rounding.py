"""Judges a quantised model, in which two right engines may round a value to different sides.

Each such step makes others in the next layer, so the outputs of a deep model drift apart. Here the
reference goes on from our integers after every rounding, and so judges each layer by itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import onnx

from stepwell.dialects.onnx.loading.editing import declared_like, with_outputs
from stepwell.dialects.onnx.loading.library import operator_name
from stepwell.pipelines.common.comparison import Comparison
from stepwell.runtime.memory import Array
from stepwell.tools.common.reference import expected_outputs
from stepwell.tools.common.report import counted

_ROUNDERS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")
# Values that lie on a tie are few, whereas a wrong rule of rounding moves about half of them all.
_SHARE_THAT_MAY_DIFFER, _COUNT_THAT_MAY_DIFFER = 0.1, 2


@dataclass(frozen=True)
class Review:
    roundings: Comparison
    expected: dict[str, Array]
    """The outputs that follow from our roundings, and that the usual tolerance suits."""


def has_roundings(model: object) -> TypeGuard[onnx.ModelProto]:
    return isinstance(model, onnx.ModelProto) and bool(_results_of_rounders(model))


def review_roundings(
    model: onnx.ModelProto,
    feeds: Mapping[str, Array],
    run: Callable[[onnx.ModelProto], Mapping[str, Array]],
    is_plain: bool = False,
    seed: int | None = None,
) -> Review:
    """`run` compiles a model in the way that is being judged, and runs it on the feeds."""
    names = _results_of_rounders(model)
    found = run(with_outputs(model, names))
    ours = {name: found[name] for name in names if found[name].dtype.kind in "iu"}
    following, own_names = _following(model, ours)
    _, theirs = expected_outputs(following, {**feeds, **ours}, is_plain, seed=seed)
    verdict = _compare_integers(ours, {name: theirs[own] for name, own in own_names.items()})
    results = {**theirs, **ours}
    return Review(verdict, {value.name: results[value.name] for value in model.graph.output})


def _results_of_rounders(model: onnx.ModelProto) -> list[str]:
    nodes = (node for node in model.graph.node if operator_name(node) in _ROUNDERS)
    return [name for node in nodes for name in node.output if name]


def _following(
    source: onnx.ModelProto, ours: Mapping[str, Array]
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A model that takes those tensors as inputs, and the names of its own values for them."""
    own_names = {name: f"{name} by the reference" for name in ours}
    model = with_outputs(source, own_names.values())
    for node in model.graph.node:
        node.output[:] = [own_names.get(name, name) for name in node.output]
    model.graph.input.extend(declared_like(name, array) for name, array in ours.items())
    return model, own_names


def _compare_integers(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Comparison:
    differing = 0
    for name, array in ours.items():
        if array.shape != theirs[name].shape:
            return Comparison(False, f"{name!r} should have shape {list(theirs[name].shape)}")
        steps = np.abs(array.astype(np.int64) - theirs[name])
        count, most = int(np.count_nonzero(steps)), int(steps.max(initial=0))
        if most > 1 or count > _COUNT_THAT_MAY_DIFFER + _SHARE_THAT_MAY_DIFFER * array.size:
            detail = f"{count} of {array.size} elements of {name!r} differ"
            return Comparison(False, f"{detail}, by up to {counted(most, 'step')}")
        differing += count
    total = sum(array.size for array in ours.values())
    return Comparison(True, f"{differing} of {total} integers differ, by one step")
