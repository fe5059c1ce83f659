"""Models and runs at rest: what a checkpoint holds, and our own format for it."""
