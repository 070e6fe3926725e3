"""Links object files into this process with LLVM's ORC, which knows every kind of CPU."""

from collections.abc import Iterable
from ctypes import byref, c_uint64, c_void_p

from stepwell.runtime.llvm.libllvm import check, libllvm, memory_buffer
from stepwell.runtime.process.lifetimes import release_with


class OrcImage:
    """libc and libm resolve against the process."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        llvm = libllvm()
        self._jit = c_void_p()
        check(llvm.LLVMOrcCreateLLJIT(byref(self._jit), None))
        release_with(self, llvm.LLVMOrcDisposeLLJIT, self._jit)
        library = llvm.LLVMOrcLLJITGetMainJITDylib(self._jit)
        for code in objects:
            check(llvm.LLVMOrcLLJITAddObjectFile(self._jit, library, memory_buffer(code)))

    def address(self, symbol: str) -> int:
        address = c_uint64()
        check(libllvm().LLVMOrcLLJITLookup(self._jit, byref(address), symbol.encode()))
        return address.value
