"""The decoder: its settings, weights, layers, attention kernels, KV cache and loss."""
