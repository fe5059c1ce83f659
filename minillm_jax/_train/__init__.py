"""Training: the recipe, the compiled step, the run folder and the loop."""
