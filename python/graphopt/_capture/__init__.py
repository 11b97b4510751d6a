"""Traces a model into the graph format, for export and for the backend."""
