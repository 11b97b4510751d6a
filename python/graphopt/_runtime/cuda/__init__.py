"""Calls libraries that were compiled for a GPU. It needs PyTorch, and no compiled extension."""
