"""Valid random ONNX graphs, each run in some way and compared with the reference."""
