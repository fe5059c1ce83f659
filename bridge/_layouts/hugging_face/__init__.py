"""The llama layout: transformers' dense decoders, each a small table in `families.py`."""
