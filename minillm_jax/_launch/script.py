"""Runs a script that was written for one machine as one of a slice's hosts."""

import logging
import runpy
import sys
from pathlib import Path

import jax

from minillm_jax._base.errors import log
from minillm_jax._train.cluster import join_hosts, leaving_together


def main() -> None:
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
    log.addHandler(logging.StreamHandler())  # The launcher waits for one of the progress lines.
    log.setLevel(logging.INFO)
    log.propagate = False
    join_hosts()
    if jax.distributed.is_initialized():  # A script's own call would be refused as a second one.
        jax.distributed.initialize = lambda *_, **__: None
    with leaving_together(is_shared=lambda error: False):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
