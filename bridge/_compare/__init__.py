"""Compares a JAX port with a PyTorch module. Start at `runner.py`."""
