"""Campaigns of generated graphs and of damaged files."""
