"""Passes that keep quantised tensors in integers."""
