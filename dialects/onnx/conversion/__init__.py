"""Checks a graph, and converts it node by node."""
