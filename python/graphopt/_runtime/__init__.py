"""Loads compiled libraries and calls them."""
