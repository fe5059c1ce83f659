"""The PyTorch layouts: one table each, read in both directions."""
