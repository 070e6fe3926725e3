"""Static and shared libraries of object files, through LLVM's own tools."""

import contextlib
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepwell.runtime.errors import UsageError
from stepwell.runtime.llvm.libllvm import llvm_file
from stepwell.runtime.llvm.processor import architecture_of, host

_MAGIC, _HEADER_BYTES, _SIZE_FIELD = b"!<arch>\n", 60, slice(48, 58)


def archived(objects: Sequence[bytes]) -> bytes:
    """With an index, and with no dates or owners."""
    with _workshop(objects) as (folder, members):
        _llvm_tool(folder, "llvm-ar", "rcsD", "--format=gnu", "all.a", *members)
        return (folder / "all.a").read_bytes()


def members_of(archive: bytes) -> list[bytes]:
    """In order. Loading a bundle cannot spare the time to start `llvm-ar`."""
    members, position = [], len(_MAGIC)
    while header := archive[position : position + _HEADER_BYTES]:
        start, size = position + _HEADER_BYTES, int(header[_SIZE_FIELD])
        if not header.startswith(b"/"):  # which marks the index
            members.append(archive[start : start + size])
        position = start + size + size % 2
    return members


def with_prefix(objects: Sequence[bytes], old: str, new: str) -> list[bytes]:
    """Each symbol that the objects define is renamed, and hidden from other shared libraries."""
    if old == new:
        return list(objects)
    with _workshop(objects) as (folder, members):
        _llvm_tool(folder, "llvm-ar", "rcsD", "--format=gnu", "all.a", *members)
        listed = _llvm_tool(folder, "llvm-nm", "--export-symbols", "all.a").split()
        renamed = (f"{symbol} {new}{symbol.removeprefix(old)}\n" for symbol in listed)
        (folder / "renamed").write_text("".join(renamed))
        (folder / "hidden").write_text("\n".join(listed))
        changes = "--redefine-syms=renamed", "--set-symbols-visibility=hidden=hidden"
        _llvm_tool(folder, "llvm-objcopy", *changes, "all.a")
        return members_of((folder / "all.a").read_bytes())


def shared_library(objects: Sequence[bytes], triple: str, file_name: str) -> bytes | None:
    """None where there is no C compiler for `triple` that can link one."""
    architecture = architecture_of(triple)
    native = ["cc", "gcc", "clang"] if architecture == architecture_of(host()[0]) else []
    compiler = next(filter(shutil.which, [*native, f"{architecture}-linux-gnu-gcc"]), None)
    if compiler is None:
        return None
    with _workshop(objects) as (folder, members):
        flags = "-shared", f"-Wl,-soname,{file_name}", "-o", "all.so"
        command = [compiler, *flags, *members, "-lm", "-pthread"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode == 0:
            return (folder / "all.so").read_bytes()
    reason = result.stderr.strip().partition("\n")[0]
    warnings.warn(f"{file_name} is left out, since {compiler} failed: {reason}", stacklevel=1)
    return None


@contextlib.contextmanager
def _workshop(objects: Sequence[bytes]) -> Iterator[tuple[Path, list[str]]]:
    """A temporary folder, and the name in it of each object."""
    names = [f"{number}.o" for number in range(len(objects))]
    try:
        with tempfile.TemporaryDirectory(prefix="stepwell-") as folder:
            for name, content in zip(names, objects, strict=True):
                Path(folder, name).write_bytes(content)
            yield Path(folder), names
    except OSError as error:
        raise UsageError(
            f"cannot make a library in the temporary folder: {error.strerror or error}. "
            "Make room there, or name another in TMPDIR."
        ) from None


def _llvm_tool(folder: Path, name: str, *arguments: str) -> str:
    command = [str(llvm_file(f"bin/{name}")), *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"{name} failed ({result.stderr.strip() or result.returncode})")
    return result.stdout
