"""Lays the step out on the devices: mesh, microbatches, kernel and memory."""
