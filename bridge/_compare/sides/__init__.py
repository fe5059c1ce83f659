"""The two models and their inputs, each behind one interface."""
