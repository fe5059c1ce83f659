"""What a training step needs on GPUs or a TPU slice, asked of the compiler and not of a device."""
