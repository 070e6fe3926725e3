"""Chooses algorithms, operands and schedules for a GPU, and lists the legal ones."""
