"""Imports a graph with open shapes, a segment at a time."""
