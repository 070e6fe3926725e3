"""Gives a CPU's kernels and entry points their calling conventions."""
