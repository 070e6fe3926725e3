"""Typed builders and readers of upstream MLIR's ops."""
