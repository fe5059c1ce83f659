"""From any checkpoint, adapter or live module to a `Snapshot`. Start at `load.py`."""
