"""The decoder. Read `config.py`, `layers.py`, `decoder.py` and `context.py` first."""
