"""Gives every tensor its place in memory."""
