"""Finds which PyTorch tensor each weight of a port is, and converts by that mapping."""
