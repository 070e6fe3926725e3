"""Models that may need more than one program."""
