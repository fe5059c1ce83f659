"""From a call of the module to a graph of its operations."""
