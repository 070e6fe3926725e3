"""Typed builders and views of the MLIR dialects that Stepwell uses, and the ONNX importer."""
