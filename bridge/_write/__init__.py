"""From a `Snapshot` to any layout, adapter or GGUF file. Start at `save.py`."""
