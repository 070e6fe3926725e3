"""Builds the code of one thread of a GPU kernel, under its schedule."""
