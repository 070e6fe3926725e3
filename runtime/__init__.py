"""Loads and runs compiled programs. Imports NumPy, never MLIR or onnx."""
