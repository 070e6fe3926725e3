"""Damages our own small files, and uses them as a user would."""
