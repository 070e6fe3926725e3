"""The ONNX importer: from a model file to linalg on tensors."""
