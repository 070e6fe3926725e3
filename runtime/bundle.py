"""A bundle: a folder of files under a versioned manifest. This part suits every target."""

import dataclasses
import hashlib
import importlib
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stepwell.runtime.errors import ModelError, UsageError
from stepwell.runtime.program import Manifest, ScratchSize, TensorSpec

FORMAT, VERSION = "stepwell-bundle", 1
MANIFEST = "manifest.json"
Fields = dict[str, Any]


def write_bundle(folder: Path, fields: Fields, files: Mapping[str, bytes]) -> None:
    """It is written beside its place and moved in whole, so a failure leaves the old bundle."""
    listed = {name: {"size": len(data), "sha256": _digest(data)} for name, data in files.items()}
    content = {"format": FORMAT, "format_version": VERSION, **fields, "files": listed}
    manifest = json.dumps({**content, "sha256": digest_of_fields(content)}, indent=1) + "\n"
    try:
        require_replaceable(folder)
        final = folder.resolve()
        partial = final.with_name(f".stepwell-{secrets.token_hex(4)}.partial")
        partial.mkdir(parents=True)
        try:
            for name, data in {**files, MANIFEST: manifest.encode()}.items():
                (partial / name).write_bytes(data)
            _swap_in(partial, final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"cannot write {folder}: {error.strerror}. Choose another place."
        ) from None


def require_replaceable(folder: Path) -> None:
    """Only nothing, an empty folder, or a bundle with no other files may be written over."""
    if not os.path.lexists(folder):
        return
    try:
        present = set(os.listdir(folder))
        own = {MANIFEST, *_read_manifest(folder)["files"]} if present else set()
    except (OSError, ModelError):
        present, own = {folder.name}, set()
    if present - own:
        raise UsageError(
            f"{folder} holds something other than a bundle, which would be lost. "
            "Choose a new or empty folder."
        )


def read_bundle(folder: Path) -> tuple[Fields, dict[str, bytes]]:
    """The manifest's fields and the other files, each checked against its checksum."""
    fields, files = _read_manifest(folder), {}
    for name, expected in fields["files"].items():
        if Path(name).name != name:
            raise ModelError(f"{folder / MANIFEST} names a file outside the bundle. Save it again.")
        files[name] = _read(folder / name)
        if _digest(files[name]) != expected["sha256"]:
            raise ModelError(
                f"{folder / name} is truncated or altered. Copy or save the bundle again."
            )
    return fields, files


def spec_fields(spec: TensorSpec) -> Fields:
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape}


def spec_from(fields: Fields) -> TensorSpec:
    if fields["dtype"] not in np.sctypeDict:
        importlib.import_module("ml_dtypes")  # which teaches NumPy bfloat16 and its like
    return TensorSpec(fields["name"], np.dtype(fields["dtype"]), tuple(fields["shape"]))


def manifest_fields(manifest: Manifest) -> Fields:
    specs = {
        side: list(map(spec_fields, getattr(manifest, side))) for side in ("inputs", "outputs")
    }
    return dataclasses.asdict(manifest) | specs


def manifest_from(fields: Fields) -> Manifest:
    return Manifest(
        inputs=tuple(map(spec_from, fields["inputs"])),
        outputs=tuple(map(spec_from, fields["outputs"])),
        weights_size=fields["weights_size"],
        copied_weights=fields["copied_weights"],
        prepare_inputs=tuple(fields["prepare_inputs"]),
        prepare_scratch=fields["prepare_scratch"] and ScratchSize(**fields["prepare_scratch"]),
        scratch=ScratchSize(**fields["scratch"]),
        faults=tuple(fields["faults"]),
    )


def _read_manifest(folder: Path) -> Fields:
    path = folder / MANIFEST
    try:
        fields = json.loads(_read(path))
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ModelError(
            f"{path} is truncated, or is not a bundle's. Copy or save the bundle again."
        )
    if fields.get("format_version") != VERSION:
        raise ModelError(
            f"{folder} has format version {fields.get('format_version')!r}, but this Stepwell "
            f"reads version {VERSION}. Upgrade Stepwell, or save the bundle again with this one."
        )
    if fields.pop("sha256", None) != digest_of_fields(fields):
        raise ModelError(f"{path} has been altered. Copy or save the bundle again.")
    return fields


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(
            f"cannot read {path}: {error.strerror}. Give the folder that `model.save` wrote."
        ) from None


def _swap_in(new: Path, final: Path) -> None:
    if not final.exists():
        new.rename(final)
        return
    old = final.rename(new.with_suffix(".old"))
    try:
        new.rename(final)
    except BaseException:
        old.rename(final)
        raise
    shutil.rmtree(old, ignore_errors=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_fields(fields: Fields) -> str:
    """It does not depend on how the file is spaced or ordered."""
    return _digest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
