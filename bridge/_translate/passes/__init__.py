"""One pass over the graph for each improvement to the text."""
