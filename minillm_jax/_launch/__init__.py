"""Starts work on every host of a Cloud TPU slice, and sees it through preemptions."""
