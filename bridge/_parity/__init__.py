"""Compares a Flax model with a PyTorch one, and finds where and why they differ."""
