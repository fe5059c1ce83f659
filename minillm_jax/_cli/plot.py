from collections.abc import Sequence

from minillm_jax._cli._common import parse
from minillm_jax._errors import require


def command(runs: tuple[str, ...], /, out: str = "metrics.png") -> None:
    """Draw the loss, learning rate and throughput of one or several runs.

    Args:
        runs: Run folders.
        out: The picture to write: .png, .svg or .pdf.
    """
    from minillm_jax._train.plot import plot

    require(runs, "Name at least one run folder.")
    plot(runs, out)
    print(out)


def main(arguments: Sequence[str]) -> None:
    parse(command, "plot", arguments)
