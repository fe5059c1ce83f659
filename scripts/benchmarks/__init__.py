"""Every figure in the docs. `scripts/benchmark --help` lists them."""
