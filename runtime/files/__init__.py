"""Reads arrays from files, and writes any file safely."""
