"""Rules that are written as Python functions."""
