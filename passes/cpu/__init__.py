"""Schedules, emitters and lowering for CPUs."""
