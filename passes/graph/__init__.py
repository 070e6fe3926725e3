"""Rewrites of linalg on tensors, shared by every target."""
