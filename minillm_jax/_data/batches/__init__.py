"""From a store to the batch of each step."""
