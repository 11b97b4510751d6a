"""A compiler for PyTorch training graphs."""
