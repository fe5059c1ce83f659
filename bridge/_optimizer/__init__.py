"""Carries an optimizer's state and schedule between PyTorch and us."""
