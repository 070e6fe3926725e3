"""Typed builders and views of the MLIR dialects that Stepwell uses, and the ONNX importer."""

from stepwell.runtime.process.entries import import_native

import_native("mlir.ir")  # before a plain import can meet a small stack
