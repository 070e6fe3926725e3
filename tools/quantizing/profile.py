"""The calibration profile: what a model's tensors held over the samples, and its file."""

import hashlib
import json
import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stepwell.dialects.onnx.types import to_array
from stepwell.runtime.errors import UsageError
from stepwell.runtime.memory import Array
from stepwell.tools.files import replacing
from stepwell.tools.quantizing.histogram import BINS, LEAST_EXPONENT, Histogram

_FORMAT, _VERSION = "stepwell-calibration-profile", 1
_CURE = "Calibrate again, without it."


@dataclass
class Profile:
    model: str
    """The fingerprint of the model."""
    samples: int
    tensors: dict[str, Histogram]
    means: dict[str, Array]
    """Of each channel, for the inputs of layers whose bias can be corrected."""

    def save(self, path: str | os.PathLike[str]) -> None:
        tensors = {name: _as_entry(seen) for name, seen in self.tensors.items()}
        head = {"format": _FORMAT, "version": _VERSION, "model": self.model}
        means = {name: values.tolist() for name, values in self.means.items()}
        content = {**head, "samples": self.samples, "tensors": tensors, "means": means}
        with replacing(Path(path)) as file:
            file.write(f"{json.dumps(content, separators=(',', ':'))}\n".encode())

    def require_fit(self, model: str, tensors: Collection[str], label: str) -> None:
        if self.model != model:
            raise UsageError(f"{label} was made for another model, or for other weights. {_CURE}")
        if missing := [name for name in tensors if name not in self.tensors]:
            raise UsageError(f"{label} has no values for tensor {missing[0]!r}. {_CURE}")


def read_profile(path: Path) -> Profile:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError
        if content["version"] > _VERSION:
            raise UsageError(
                f"{path} is a version {content['version']} profile, and this Stepwell reads up to "
                f"version {_VERSION}. Upgrade Stepwell, or calibrate again."
            )
        tensors = {name: _from_entry(entry) for name, entry in content["tensors"].items()}
        means = {name: np.asarray_chkfinite(v, np.float64) for name, v in content["means"].items()}
        return Profile(content["model"], int(content["samples"]), tensors, means)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check its path.") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UsageError(f"{path} is damaged, or is not a calibration profile. {_CURE}") from None


def fingerprint(model: onnx.ModelProto) -> str:
    """Of the nodes and weights, but not of declared shapes, node names or metadata."""
    digest = hashlib.sha256()
    for node in model.graph.node:
        digest.update(json.dumps([node.op_type, list(node.input), list(node.output)]).encode())
        for attribute in sorted(node.attribute, key=lambda each: each.name):
            digest.update(attribute.SerializeToString(deterministic=True))
    for tensor in sorted(model.graph.initializer, key=lambda each: each.name):
        digest.update(json.dumps([tensor.name, list(tensor.dims)]).encode())
        digest.update(to_array(tensor, f"initializer {tensor.name!r}").tobytes())
    return digest.hexdigest()


def _as_entry(seen: Histogram) -> dict[str, Any]:
    return {
        "low": seen.low,
        "high": seen.high,
        "exponent": seen.exponent,
        "first_bin": int(np.argmax(seen.counts > 0)),
        "counts": np.trim_zeros(seen.counts).tolist(),
    }


def _from_entry(entry: dict[str, Any]) -> Histogram:
    low, high, exponent = float(entry["low"]), float(entry["high"]), int(entry["exponent"])
    counts, first = np.array(entry["counts"], np.int64), entry["first_bin"]
    bound = math.ldexp(1, exponent)
    is_sound = -bound < low <= 0 <= high < bound and LEAST_EXPONENT <= exponent <= 128
    if not is_sound or counts.ndim != 1 or np.any(counts < 0):
        raise ValueError
    return Histogram(low, high, exponent, np.pad(counts, (first, BINS - first - len(counts))))
