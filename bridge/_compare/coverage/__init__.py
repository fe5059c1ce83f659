"""What a check that passes has not exercised, and the further trials that reach it."""
