"""Turns optimized graphs back into torch.fx."""
