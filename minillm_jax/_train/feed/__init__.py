"""Opens a run's data, and gives the loop its batches."""
