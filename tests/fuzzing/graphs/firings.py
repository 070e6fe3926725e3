"""Notes which passes changed the IR, and which emitters ran.

An instrument would turn the cache off, so this wraps their methods. Work that the cache saves is
not counted.
"""

import contextlib
import re
from unittest import mock

from stepwell.passes.base import REGISTRY, Upstream
from stepwell.passes.cpu import emit_kernels as cpu
from stepwell.passes.cuda import emit_kernels as cuda
from stepwell.passes.cuda import engines

_EMITTERS = {
    "tiles": (cpu.NestEmitter, "emit"),
    "Winograd": (cpu.WinogradEmitter, "emit"),
    "chain": (cpu, "emit_chain"),
    "GPU thread": (cuda.ThreadEmitter, "emit"),
    "GPU team": (cuda.TeamEmitter, "emit"),
    "GPU chain": (cuda.ChainEmitter, "emit"),
    "GPU scatter": (cuda.ScatterEmitter, "emit"),
    "GPU Winograd transform": (cuda.TransformEmitter, "emit"),
    "GPU matrix product, fma": (engines.FmaEngine, "__init__"),
    "GPU matrix product, mma": (engines.MmaEngine, "__init__"),
    "GPU matrix product, wgmma": (engines.WgmmaEngine, "__init__"),
}
# A pass that only says why it declined, or removes a note, has not fired.
_NOTES = re.compile(r" attrs = +\{.*\}(?= \{$)", re.MULTILINE)
_WRITES_NOTES = {"choose-algorithms"}


def _passes():
    return {n: each for n, each in REGISTRY.items() if each.is_built_in() and each is not Upstream}


def all_that_can_fire():
    return {f"pass {name}" for name in _passes()} | {f"emitter {name}" for name in _EMITTERS}


@contextlib.contextmanager
def firings():
    """Gives a set, which fills with names."""
    fired = set()
    with contextlib.ExitStack() as stack:
        for name, each in _passes().items():
            stack.enter_context(mock.patch.object(each, "apply", _watched(each.apply, name, fired)))
        for name, (owner, method) in _EMITTERS.items():
            noted = _noted(getattr(owner, method), f"emitter {name}", fired)
            stack.enter_context(mock.patch.object(owner, method, noted))
        yield fired


def _watched(apply, name, fired):
    def text(module):
        printed = module.operation.get_asm(assume_verified=True)
        return printed if name in _WRITES_NOTES else _NOTES.sub("", printed)

    def watched(self, module):
        if f"pass {name}" in fired:
            return apply(self, module)
        before = text(module)
        apply(self, module)
        if text(module) != before:
            fired.add(f"pass {name}")

    return watched


def _noted(function, name, fired):
    def noted(*arguments, **options):
        fired.add(name)
        return function(*arguments, **options)

    return noted
