"""Which kernels the CPU's emitters take."""

from stepwell.dialects.ir.func import Function
from stepwell.passes.nests.chain import Chain
from stepwell.passes.nests.nest import Nest
from stepwell.passes.nests.reader import Declined, ScatterLoop, read_parts
from stepwell.passes.nests.winograd_reader import WinogradKernel

Kernel = tuple[Nest, ...] | WinogradKernel | Chain


def read_kernel(function: Function) -> Kernel | Declined:
    match parts := read_parts(function):
        case Declined():
            return parts
        case (WinogradKernel() | Chain() as kernel,):
            return kernel
        case (ScatterLoop(), *_):
            return Declined("no emitter: a scatter's updates must be made in order")
    nests = tuple(part.merged() for part in parts if isinstance(part, Nest))
    return nests if len(nests) == len(parts) else Declined("no emitter: Winograd is not whole")
