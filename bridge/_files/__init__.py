"""Checkpoint files as PyTorch users save them. Nothing here runs code from a file."""
