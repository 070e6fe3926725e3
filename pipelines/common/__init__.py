"""Threads, child processes, timing and comparison, for any part above."""
