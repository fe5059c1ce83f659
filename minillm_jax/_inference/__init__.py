"""Sampling from a model, scoring texts and tasks, and looking at activations."""
