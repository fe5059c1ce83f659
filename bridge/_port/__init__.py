"""Parity between any JAX port and any PyTorch module, by values and not by names."""
