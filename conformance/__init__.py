"""Runs PyTorch's OpInfo database through graphopt. See docs/correctness.md."""
