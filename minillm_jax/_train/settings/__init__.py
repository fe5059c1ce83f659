"""Every setting of a run: its declaration, its defaults, and how it is read."""
