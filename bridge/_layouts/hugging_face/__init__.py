"""The llama layout: transformers' decoders, each a small table in `families.py`."""
