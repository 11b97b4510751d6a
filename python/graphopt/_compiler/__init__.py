"""Runs the graphopt command for Python, and lends it what only this process has."""
