"""From MLIR's LLVM dialect to object code or assembly."""

import ctypes
from ctypes import PYFUNCTYPE, c_char_p, c_void_p, py_object

from mlir import ir
from mlir._mlir_libs import _mlirDialectsLLVM

from stepwell.dialects.builtin import nested_operations
from stepwell.dialects.targets.machine import Machine
from stepwell.runtime.errors import CompilerError
from stepwell.runtime.llvm.codegen import Effort as Effort
from stepwell.runtime.llvm.codegen import machine_code

# The bindings' translate_module_to_llvmir never frees its text, so we call what it calls.
_MLIR = ctypes.PyDLL(_mlirDialectsLLVM.__file__)
_to_text = PYFUNCTYPE(c_void_p, c_void_p)(("mlirTranslateModuleToLLVMIRToString", _MLIR))
_free_text = PYFUNCTYPE(None, c_void_p)(("LLVMDisposeMessage", _MLIR))
_unwrap = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def translate(module: ir.Module) -> str:
    """The module as LLVM IR. The translator aborts on an op of another dialect, so look first."""
    names = {op.name for op in nested_operations(module.operation)}
    if leftovers := sorted(n for n in names if not n.startswith(("llvm.", "builtin.module"))):
        raise CompilerError(f"ops were not lowered to the LLVM dialect: {', '.join(leftovers)}")
    text = _to_text(_unwrap(module.operation._CAPIPtr, b"mlir.ir.Operation._CAPIPtr"))
    try:
        return ctypes.string_at(text).decode()
    finally:
        _free_text(text)


def generate(llvm_ir: str, machine: Machine, effort: Effort, assembly: bool = False) -> bytes:
    return machine_code(llvm_ir, machine.triple, machine.cpu, machine.features, effort, assembly)
