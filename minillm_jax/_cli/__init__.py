"""The `minillm` command: one thin file for each of its commands.

Each imports JAX inside its function, so that `--help` does not wait for it.
"""
