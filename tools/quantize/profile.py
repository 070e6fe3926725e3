"""The calibration profile: what a model's tensors held over the samples, and its file."""

import hashlib
import json
import math
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stepwell.dialects.onnx.loading.types import to_array
from stepwell.runtime.bundles.bundle import digest_of_fields
from stepwell.runtime.errors import UsageError
from stepwell.runtime.files.lfs import refuse_lfs_pointer
from stepwell.runtime.files.writing import replacing, require_apart
from stepwell.runtime.memory import Array
from stepwell.tools.quantize.histogram import BINS, LEAST_EXPONENT, Histogram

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
    sources: tuple[Path, ...] = field(default=(), compare=False)
    """The files of the model and the samples, which saving must spare."""

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = _as_fields(self)
        content = {"format": _FORMAT, "version": _VERSION, **fields}
        content["sha256"] = digest_of_fields(fields)
        require_apart([Path(path)], self.sources)
        with replacing(Path(path)) as file:
            file.write(f"{json.dumps(content, separators=(',', ':'))}\n".encode())

    def require_fit(self, model: str, tensors: Collection[str], label: str) -> None:
        if self.model != model:
            raise UsageError(f"{label} was made for another model, or for other weights. {_CURE}")
        if missing := [name for name in tensors if name not in self.tensors]:
            raise UsageError(f"{label} has no values for tensor {missing[0]!r}. {_CURE}")


def read_profile(path: Path) -> Profile:
    try:
        refuse_lfs_pointer(text := path.read_bytes(), path, UsageError)
        content = json.loads(text)
        if content["format"] != _FORMAT:
            raise ValueError
        if content["version"] > _VERSION:
            raise UsageError(
                f"{path} is a version {content['version']} profile, and this Stepwell reads up to "
                f"version {_VERSION}. Upgrade Stepwell, or calibrate again."
            )
        tensors = {name: _from_entry(entry) for name, entry in content["tensors"].items()}
        means = {name: np.asarray_chkfinite(v, np.float64) for name, v in content["means"].items()}
        profile = Profile(content["model"], int(content["samples"]), tensors, means)
        # Of the values, so that the file may be reformatted. The first profiles had none.
        if "sha256" in content and content["sha256"] != digest_of_fields(_as_fields(profile)):
            raise ValueError
        return profile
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


def _as_fields(profile: Profile) -> dict[str, Any]:
    tensors = {name: _as_entry(seen) for name, seen in profile.tensors.items()}
    means = {name: values.tolist() for name, values in profile.means.items()}
    return {"model": profile.model, "samples": profile.samples, "tensors": tensors, "means": means}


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
    if not (is_sound and counts.ndim == 1 and np.all(counts >= 0) and 0 <= first <= BINS):
        raise ValueError
    return Histogram(low, high, exponent, np.pad(counts, (first, BINS - first - len(counts))))
