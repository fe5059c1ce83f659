from collections.abc import Sequence
from typing import Literal

from minillm_jax._base.errors import require
from minillm_jax._base.terminal import echo
from minillm_jax._cli._common import parse


def command(
    runs: tuple[str, ...],
    /,
    out: str = "metrics.png",
    metrics: tuple[str, ...] = (),
    by: Literal["step", "tokens", "flops", "time"] = "step",
    log_x: bool = False,
    log_y: bool = False,
) -> None:
    """Draw the metrics of one or several runs.

    Args:
        runs: Run folders.
        out: The picture to write: .png, .svg or .pdf.
        metrics: A panel for each, such as val_loss or 'expert_load/*'. By default loss, lr and
            tokens_per_s.
        by: The horizontal axis. time leaves out validation, saving and pauses.
        log_x: Make the horizontal axis logarithmic.
        log_y: Make the vertical axis logarithmic, in the panels with no value below 0.
    """
    from minillm_jax._train.logs.plot import plot

    require(runs, "Name at least one run folder.")
    plot(runs, out, by, metrics, log_x, log_y)
    echo(out)


def main(arguments: Sequence[str]) -> None:
    parse(command, "plot", arguments)
