"""Models and runs on disk: what a checkpoint holds, and our own format for it."""
