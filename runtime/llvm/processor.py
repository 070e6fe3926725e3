"""Which CPUs can run a piece of code, and what this machine's CPU is."""

import ctypes
import functools
import platform
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stepwell.runtime.errors import UsageError
from stepwell.runtime.llvm.libllvm import libllvm

# The features whose instructions LLVM may choose, under its names for them, each with its bit.
# On x86-64, a word of bits is a leaf, a subleaf and a register (0 is eax) of `cpuid`.
CPUID_BITS = {
    (1, 0, 2): {
        "sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22,
        "popcnt": 23, "avx": 28, "f16c": 29,
    },
    (7, 0, 1): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21,
        "avx512cd": 28, "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, 2): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, 3): {"avx512fp16": 23},
    (7, 1, 0): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, 3): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10},
    (0x80000001, 0, 2): {"lzcnt": 5},
}  # fmt: skip
# On aarch64, it is Linux's AT_HWCAP or AT_HWCAP2.
HWCAP_BITS = {
    16: {
        "lse": 8, "fullfp16": 10, "rdm": 12, "complxnum": 14, "rcpc": 15, "sha3": 17,
        "dotprod": 20, "sve": 22, "fp16fml": 23, "rcpc-immo": 26,
    },
    26: {"sve2": 1, "i8mm": 13, "bf16": 14},
}  # fmt: skip
_LINUX_NAMES = {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm"}  # the rest differ in punctuation only
# These would gain kernels nothing, and would tie code to one maker's CPUs or to the very newest.
_TURNED_OFF = {
    "adx", "avx10.2", "ccmp", "cf", "egpr", "fma4", "movrs", "ndd", "nf", "ppx", "prfchw",
    "push2pop2", "sse4a", "tbm", "xop", "zu",
}  # fmt: skip


@dataclass(frozen=True)
class Cpu:
    """What a program was compiled for."""

    target: str
    triple: str
    features: tuple[str, ...]
    """Those that a CPU needs to run it."""

    @property
    def architecture(self) -> str:
        return architecture_of(self.triple)

    @property
    def obstacle(self) -> str | None:
        """Why this machine cannot run the code, if it cannot."""
        if self.architecture != (own := architecture_of(platform.machine())):
            return f"it is for {self.architecture}, and this CPU is {own}"
        if _listed_features().issuperset(self.features):  # which spares a bundle loading libLLVM
            return None
        missing = sorted(set(self.features) - host_features())
        return f"this CPU lacks {', '.join(missing)}" if missing else None

    def refusal(self) -> UsageError:
        return UsageError(
            f"this machine cannot run the code for {self.target}: {self.obstacle}. Compile the "
            "model for the target 'cpu' here, or run its bundle on a machine that suits it."
        )


def architecture_of(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def mask_of(bits: dict[str, int], features: Iterable[str]) -> int:
    return sum(1 << bits[name] for name in features if name in bits)


@functools.cache
def host() -> tuple[str, str, str]:
    """The triple, the CPU's name and the list of features with which LLVM compiles for it."""
    llvm = libllvm()
    triple, name = llvm.LLVMGetDefaultTargetTriple().decode(), llvm.LLVMGetHostCPUName().decode()
    flags = llvm.LLVMGetHostCPUFeatures().decode().split(",")
    flags = [f"-{flag[1:]}" if flag[1:] in _TURNED_OFF else flag for flag in flags]
    return triple, name, ",".join(sorted(flags))


@functools.cache
def _listed_features() -> frozenset[str]:
    """The x86 features that Linux says this CPU has. It does not list the newest."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            flags = next((line for line in lines if line.startswith("flags")), "")
    except OSError:
        return frozenset()
    listed, names = flags.replace("_", "").split(), (n for b in CPUID_BITS.values() for n in b)
    return frozenset(n for n in names if _LINUX_NAMES.get(n, n.replace(".", "")) in listed)


@functools.cache
def host_features() -> frozenset[str]:
    """Those of the tables above that this CPU has."""
    if architecture_of(host()[0]) == "x86_64":
        flags = host()[2].split(",")
        return frozenset(n for bits in CPUID_BITS.values() for n in bits if f"+{n}" in flags)
    if sys.platform != "linux":
        return frozenset()
    word = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return frozenset(
        name for key, bits in HWCAP_BITS.items() for name in bits if word(key) >> bits[name] & 1
    )
