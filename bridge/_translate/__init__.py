"""Writes the Flax port of a PyTorch module, and proves it."""
