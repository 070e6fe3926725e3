"""The parts of LLVM that a process needs without MLIR: code generation and archives."""
