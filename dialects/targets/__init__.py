"""Descriptions of the processors that a module can be compiled for."""
