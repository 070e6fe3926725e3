"""Calibrates a float model on sample data, and writes it in QDQ form."""
