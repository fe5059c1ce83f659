"""Follows the values of both forward passes, to find where they first differ."""
