"""Graphs with open dimensions, each of which is compiled once and run at several sizes."""
