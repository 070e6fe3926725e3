"""Builds a CPU kernel's loops and vectors under its schedule."""
