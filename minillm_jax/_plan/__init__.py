"""What a training step needs on a TPU slice, asked of the compiler and not of a TPU."""
