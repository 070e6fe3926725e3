"""Chooses algorithms, panels and schedules for a CPU, and lists the legal ones."""
