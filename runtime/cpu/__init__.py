"""Runs object code on this machine's CPUs."""
