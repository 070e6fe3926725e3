"""The tuning log, and how a compilation follows it."""
