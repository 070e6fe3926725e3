"""Looks inside a run, kernel by kernel."""
