"""Sampling from a model, scoring a text, and looking at activations."""
