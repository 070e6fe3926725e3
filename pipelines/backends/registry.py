"""Finds the backend of a target's name, or of a module."""

from typing import Any

from mlir import ir

from stepwell.passes import target_info
from stepwell.pipelines.backends.base import Backend
from stepwell.pipelines.backends.cpu.backend import CpuBackend
from stepwell.pipelines.backends.cuda.backend import CudaBackend
from stepwell.runtime.errors import ModelError, UsageError

AnyBackend = Backend[Any]
BACKENDS: dict[str, type[AnyBackend]] = {}
HOST: type[AnyBackend] = CpuBackend
"""Its -O0 is the reference for every other target and level."""


def register(backend: type[AnyBackend]) -> None:
    BACKENDS[backend.name] = backend
    target_info.REGISTRY.append(backend)


def backend_type(target: str) -> type[AnyBackend]:
    if found := BACKENDS.get(str(target).partition(":")[0]):
        return found
    known = ", ".join(name for each in BACKENDS.values() for name in each.targets)
    raise UsageError(f"there is no target {target!r}. Choose from: {known}.")


def backend_for(
    target: str, threads: int | None = None, precision: str = "fp32", device: int = 0
) -> AnyBackend:
    return backend_type(target).named(target, threads, precision, device)


def has_target(module: ir.Module) -> bool:
    return any(each.description.is_attached_to(module) for each in BACKENDS.values())


def backend_of(module: ir.Module, device: int = 0) -> AnyBackend:
    info = target_info.target_info(module)
    assert isinstance(info, Backend)
    return type(info)(info.target, device)


def saved_backend(module: ir.Module, threads: int | None, device: int) -> AnyBackend | None:
    """That of IR from a file."""
    if not has_target(module):
        return None
    try:
        backend = backend_of(module, device)
    except TypeError:
        raise ModelError(
            "the IR's description of its target is damaged. Save the stage again."
        ) from None
    return backend.resumed(threads)


def on_host(module: ir.Module) -> AnyBackend:
    """Give the module one thread of this machine's CPU as its target."""
    host = backend_for(HOST.name, threads=1)
    host.target.attach_to(module)
    return host


register(CpuBackend)
register(CudaBackend)
