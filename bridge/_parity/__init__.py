"""`parity` and `assert_parity`, and what their command needs to build both models."""
