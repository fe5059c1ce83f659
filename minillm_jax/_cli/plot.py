from collections.abc import Sequence
from typing import Literal

from minillm_jax._base.errors import require
from minillm_jax._base.terminal import echo
from minillm_jax._cli._common import parse


def command(
    runs: tuple[str, ...],
    /,
    out: str = "metrics.png",
    by: Literal["step", "tokens", "time"] = "step",
) -> None:
    """Draw the loss, learning rate and throughput of one or several runs.

    Args:
        runs: Run folders.
        out: The picture to write: .png, .svg or .pdf.
        by: The horizontal axis. time leaves out validation, saving and pauses.
    """
    from minillm_jax._train.logs.plot import plot

    require(runs, "Name at least one run folder.")
    plot(runs, out, by)
    echo(out)


def main(arguments: Sequence[str]) -> None:
    parse(command, "plot", arguments)
