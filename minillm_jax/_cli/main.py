"""Picks the command, and turns errors into a sentence and an exit code."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from minillm_jax._errors import CheckFailed, InputError, log, require

COMMANDS = {
    "prepare": "Tokenise files into a store that training maps into memory.",
    "train": "Train a model, fine-tune one, or resume a run.",
    "generate": "Continue a prompt.",
    "eval": "Score a model: loss, perplexity and bits per byte.",
    "convert": "Move a model, or a run with its optimizer, to another layout.",
    "inspect": "Show a checkpoint's layout, config, dtypes, size and step.",
    "parity": "Compare Flax with PyTorch, and name the first layer that differs.",
    "plan": "Compile a training step for a TPU slice, without the TPU.",
    "plot": "Draw the loss, learning rate and throughput of runs.",
}
USAGE = "\n".join(
    [
        "usage: minillm COMMAND [OPTIONS]\n",
        "A Llama-style decoder in JAX that computes what its PyTorch originals compute.\n",
        *(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        "\n`minillm COMMAND --help` explains each flag.",
        "Exit codes: 0 done, 1 a check failed, 2 bad input.",
    ]
)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar swaps it to keep lines above itself.
        print(record.getMessage(), file=sys.stderr)


def run(arguments: Sequence[str]) -> int:
    """The exit code."""
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
        return 0
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)
    try:
        require(name in COMMANDS, f"There is no command {name!r}; choose {', '.join(COMMANDS)}.")
        importlib.import_module(f"minillm_jax._cli.{name}").main(rest)
    except CheckFailed as error:
        print(error, file=sys.stderr)
        return 1
    except BrokenPipeError:  # Whoever was reading, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def main() -> NoReturn:
    if sys.argv[1:2] in (["convert"], ["prepare"]):  # So that they remove their unfinished files.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(run(sys.argv[1:]))
