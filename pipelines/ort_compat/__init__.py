"""ONNX Runtime's interface, over compiled models."""
