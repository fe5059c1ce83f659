"""What the graph does at other sizes than the traced ones."""
