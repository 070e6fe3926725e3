"""The cache of compiled code."""
