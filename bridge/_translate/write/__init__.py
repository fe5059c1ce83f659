"""From the graph to the source file."""
