"""A bundle's weights: the table of raw ones, their file, and the seal that ends the file."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepwell.runtime.bundles.bundle import COMPACTION, Bundle, Fields, spec_fields, spec_from
from stepwell.runtime.compaction import Compaction
from stepwell.runtime.errors import InputError
from stepwell.runtime.feeds import input_array
from stepwell.runtime.memory import ALIGNMENT, Array, round_up
from stepwell.runtime.program import TensorSpec, Weights, fingerprint

SEAL_BYTES = ALIGNMENT
_WORDS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class WeightTable:
    """All that `Weights` knows but their values."""

    specs: tuple[TensorSpec, ...]
    replaceable: frozenset[str]
    fixed: dict[str, str]
    compaction: Compaction

    @staticmethod
    def of(weights: Weights) -> WeightTable:
        specs = (TensorSpec(name, each.dtype, each.shape) for name, each in weights.stored.items())
        return WeightTable(tuple(specs), weights.replaceable, weights.fixed, weights.compaction)

    @staticmethod
    def from_fields(fields: Fields) -> WeightTable:
        listed = fields["weights"]
        replaceable = frozenset(each["name"] for each in listed if each["replaceable"])
        specs, compaction = map(spec_from, listed), Compaction.from_fields(fields.get(COMPACTION))
        return WeightTable(tuple(specs), replaceable, fields["fixed_initializers"], compaction)

    @property
    def declared_specs(self) -> dict[str, TensorSpec]:
        """As the ONNX model has them."""
        specs = {spec.name: spec for spec in self.specs}
        for name in specs.keys() & self.compaction.narrowed:
            specs[name] = replace(specs[name], dtype=np.dtype(np.float32))
        for name, (source, is_transposed) in self.compaction.ties.items():
            if spec := specs.get(source):
                shape = spec.shape[::-1] if is_transposed else spec.shape
                specs[name] = TensorSpec(name, spec.dtype, shape)
        return specs

    def filled(self, arrays: Mapping[str, Array]) -> Weights:
        """`arrays` may be as the ONNX model has them."""
        stored = self.compaction.applied(arrays)
        ordered = {spec.name: stored[spec.name] for spec in self.specs}
        return Weights(ordered, self.replaceable, self.fixed, compaction=self.compaction)

    def offsets(self, stored: Container[str]) -> dict[str, int]:
        """In a file that holds just those."""
        specs = [spec for spec in self.specs if spec.name in stored]
        starts = itertools.accumulate((round_up(spec.size) for spec in specs), initial=0)
        return {spec.name: start for spec, start in zip(specs, starts, strict=False)}

    def fields(self, stored: Container[str]) -> Fields:
        offsets = self.offsets(stored)
        listed = [
            spec_fields(spec)
            | {"replaceable": spec.name in self.replaceable, "offset": offsets.get(spec.name)}
            for spec in self.specs
        ]
        compaction = {COMPACTION: self.compaction.fields()} if self.compaction else {}
        return {"weights": listed, "fixed_initializers": self.fixed, **compaction}


def sealed(arrays: Sequence[Array], seed: int) -> list[Array]:
    """The parts of a weights file. `NAME_check_weights` computes the same seal, in C."""
    parts = []
    for array in arrays:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        whole = content.size // ALIGNMENT * ALIGNMENT
        parts += [content[:whole], np.pad(content[whole:], (0, -content.size % ALIGNMENT))]
    seal, position = np.zeros(SEAL_BYTES // 8, np.uint64), 0
    seal[-1] = seed
    for words in (part.view(np.uint64) for part in parts):
        for start in range(0, words.size, _WORDS_AT_ONCE):
            some = words[start : start + _WORDS_AT_ONCE]
            odd = np.arange(2 * position + 1, 2 * (position + some.size), 2, dtype=np.uint64)
            seal[-1:] += (some ^ (some >> np.uint64(32))) @ odd
            position += some.size
    return [*parts, seal.view(np.uint8)]


def sealed_size(sizes: Sequence[int]) -> int:
    return sum(map(round_up, sizes)) + SEAL_BYTES


def require_suitable(bundle: Bundle, given: Mapping[str, Any]) -> None:
    """`given` must be the weights that were left out. Unknown names are ignored."""
    if not isinstance(given, Mapping):
        raise InputError(
            f"weights must be a dict from names to arrays, not a {type(given).__name__}."
        )
    for entry in (each for each in bundle.fields["weights"] if each["replaceable"]):
        name = entry["name"]
        is_left_out = entry["offset"] is None and not bundle.fields.get("weights_are_prepared")
        if is_left_out and name not in given:
            raise InputError(
                f"{bundle.folder} was saved without its weights, and {name!r} is missing. "
                "Pass weights=, a dict from the ONNX initializers' names to arrays, or add them "
                "with `stepwell compile MODEL --refit`."
            )
        if not is_left_out and name in given:
            raise InputError(
                f"{bundle.folder} has its own weights. Save it with weights=False to supply others."
            )
    fixed = bundle.fields["fixed_initializers"]
    for name in sorted(fixed.keys() & given.keys()):
        if fingerprint(np.asarray(given[name])) != fixed[name]:
            raise InputError(
                f"{name!r} was compiled into the code with another value. Compile the model again."
            )


def read_raw_weights(bundle: Bundle, given: Mapping[str, Any]) -> Weights:
    require_suitable(bundle, given)
    table = WeightTable.from_fields(bundle.fields)
    declared, arrays = table.declared_specs, {}
    for entry, spec in zip(bundle.fields["weights"], table.specs, strict=True):
        if entry["offset"] is not None:
            arrays[spec.name] = np.ndarray(spec.shape, spec.dtype, bundle.weights, entry["offset"])
        else:
            arrays[spec.name] = _given_weight(given[spec.name], spec, declared[spec.name])
    for name, tie in table.compaction.ties.items():
        if name in given and tie.source in table.replaceable:
            arrays[name] = input_array(declared[name], given[name], "weight")
    return table.filled(arrays)


def _given_weight(given: Any, stored: TensorSpec, declared: TensorSpec) -> Array:
    """It may be as saved IR keeps it. It is never the caller's array, which may change later."""
    spec = stored if isinstance(given, np.ndarray) and given.dtype == stored.dtype else declared
    array = input_array(spec, given, "weight")
    return array.copy() if spec == stored else array
