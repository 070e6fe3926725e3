"""Reads ONNX files, and what a model declares."""
