"""Runs PTX on an NVIDIA GPU. It needs NumPy, cuda-bindings and the driver."""
