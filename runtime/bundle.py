"""A bundle: a folder of files under a versioned manifest. This part suits every target."""

import dataclasses
import hashlib
import importlib
import json
import mmap
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stepwell.runtime.errors import ModelError, UsageError
from stepwell.runtime.lfs import POINTER_START, refuse_lfs_pointer
from stepwell.runtime.memory import Array
from stepwell.runtime.origin import Origin
from stepwell.runtime.program import Manifest, ScratchSize, TensorSpec

FORMAT, VERSION = "stepwell-bundle", 1
MANIFEST, EXAMPLE = "manifest.json", "main.c"
_PLANNED = "planned.mlir"
_SHA256, _XXH3 = "sha256", "xxh3_128"
Fields = dict[str, Any]
Parts = Sequence[bytes | Array]


@dataclasses.dataclass(frozen=True)
class Bundle:
    """One that has been read, and whose every file matched its checksum."""

    folder: Path
    origin: Origin
    fields: Fields
    files: dict[str, bytes]
    """All but the weights."""
    weights: Array
    """The bytes of their file, mapped."""


def is_bundle(path: Path) -> bool:
    """Whether a command should take it for one. No other kind of model is a folder."""
    return os.path.isdir(path)


def write_bundle(
    folder: Path, origin: Origin, fields: Fields, files: Mapping[str, bytes], weights: Parts
) -> None:
    """It is written beside its place and moved in whole, so a failure leaves the old bundle."""
    contents: dict[str, Parts] = {name: [data] for name, data in files.items()}
    contents |= {_PLANNED: [origin.planned.encode()], _weights_file(origin.name): weights}
    manifest = _manifest_text(origin, fields, contents)
    try:
        require_replaceable(folder)
        final = folder.resolve()
        partial = final.with_name(f".stepwell-{secrets.token_hex(4)}.partial")
        partial.mkdir(parents=True)
        try:
            for name, parts in {**contents, MANIFEST: [manifest.encode()]}.items():
                _write(partial / name, parts)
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
        listed = _read_manifest(folder)["files"] if present else {}
        others = sorted(present - {MANIFEST, *listed})
        if EXAMPLE in present & listed.keys():  # the one file that invites editing
            is_intact = _matches(_read(folder / EXAMPLE), listed[EXAMPLE])
            others += [] if is_intact else [f"an edited {EXAMPLE}"]
    except (OSError, ModelError):
        others = [""]
    if others:
        example = f" ({others[0]})" if others[0] and others[0].isprintable() else ""
        raise UsageError(
            f"{folder} holds something other than a bundle{example}, which would be lost. "
            "Move that away, or choose a new or empty folder."
        )


def read_bundle(folder: Path) -> Bundle:
    fields = _read_manifest(folder)
    own, listed = fields.pop("origin", {}), fields.pop("files")
    weights_file = _weights_file(own.get("name", Origin.name))
    if any(Path(name).name != name for name in [*listed, weights_file]):
        raise ModelError(f"{folder / MANIFEST} names a file outside the bundle. Save it again.")
    files = {name: _read(folder / name) for name in listed if name != weights_file}
    weights = _map(folder / weights_file)
    for name, expected in listed.items():
        if not _matches(content := files.get(name, weights), expected):
            refuse_lfs_pointer(bytes(content[: len(POINTER_START)]), folder / name, ModelError)
            raise ModelError(
                f"{folder / name} is truncated or altered. Copy or save the bundle again."
            )
    own |= {"graph": tuple(own.get("graph", ())), "planned": files.pop(_PLANNED, b"").decode()}
    return Bundle(folder, Origin(**own), fields, files, weights)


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


def _weights_file(name: str) -> str:
    return f"{name}.weights"


def _manifest_text(origin: Origin, fields: Fields, contents: Mapping[str, Parts]) -> str:
    # SHA-256 of a CPU's weights would take longer than all the rest of loading.
    quick = _weights_file(origin.name) if "cpu" in fields else None
    listed = {}
    for name, parts in sorted(contents.items()):
        kind = _XXH3 if name == quick else _SHA256
        listed[name] = {"size": sum(map(len, parts)), kind: _digest(parts, kind)}
    own = {name: value for name, value in vars(origin).items() if name != "planned"}
    content = {"format": FORMAT, "format_version": VERSION, **fields}
    content |= {"origin": own, "files": listed}
    return json.dumps({**content, _SHA256: digest_of_fields(content)}, indent=1) + "\n"


def _read_manifest(folder: Path) -> Fields:
    path = folder / MANIFEST
    refuse_lfs_pointer(content := _read(path), path, ModelError)
    try:
        fields = json.loads(content)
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
        raise _unreadable(path, error) from None


def _map(path: Path) -> Array:
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)  # the checksum reads every page
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            pages = mmap.mmap(file.fileno(), size, flags, mmap.PROT_READ) if size else b""
    except OSError as error:
        raise _unreadable(path, error) from None
    return np.frombuffer(pages, np.uint8)


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(
        f"cannot read {path}: {error.strerror}. Give the folder that `model.save` wrote."
    )


def _write(path: Path, parts: Parts) -> None:
    with path.open("wb") as file:
        file.writelines(map(_buffer, parts))
        file.flush()
        os.fsync(file.fileno())  # some file systems report a full disk no sooner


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


def _matches(content: bytes | Array, expected: Fields) -> bool:
    kind = _XXH3 if _XXH3 in expected else _SHA256
    return bool(_digest([content], kind) == expected[kind])


def _digest(parts: Parts, kind: str = _SHA256) -> str:
    digest = importlib.import_module("xxhash").xxh3_128() if kind == _XXH3 else hashlib.sha256()
    for part in parts:
        digest.update(_buffer(part))
    return str(digest.hexdigest())


def _buffer(part: bytes | Array) -> bytes | memoryview:
    return part if isinstance(part, bytes) else part.data


def digest_of_fields(fields: Fields) -> str:
    """It does not depend on how the file is spaced or ordered."""
    return _digest([json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()])
