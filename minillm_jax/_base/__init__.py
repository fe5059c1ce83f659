"""What everything else rests on: errors, limits, the terminal and worker processes."""
