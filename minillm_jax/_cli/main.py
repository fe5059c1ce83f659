"""Picks the command, and turns errors into a sentence and an exit code."""

import gc
import importlib
import logging
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

from minillm_jax import __version__
from minillm_jax._base.errors import CheckFailed, explained, log, require
from minillm_jax._base.terminal import silence_if_closed, tell
from minillm_jax._base.user_code import described, users_line

COMMANDS = {
    "prepare": "Tokenise files into a store that many runs can read.",
    "train": "Train a model, fine-tune one, or resume a run.",
    "generate": "Continue a prompt, or a file of them.",
    "chat": "Hold a conversation with a model.",
    "eval": "Score a model on data, or on lm-evaluation-harness's tasks.",
    "convert": "Move a model, or a run with its optimizer, to another layout.",
    "inspect": "Describe a checkpoint, or show data as a model will see it.",
    "parity": "Compare JAX with PyTorch, and say where they first differ.",
    "match": "Find which PyTorch tensor each weight of a JAX port is, and convert them.",
    "translate": "Write the Flax port of a PyTorch model, and prove it.",
    "plan": "Compile a training step for GPUs or a TPU slice, without having them.",
    "launch": "Start training, or a script of your own, on every host of a Cloud TPU slice.",
    "compare": "Print the settings in which runs differ, beside their losses and scores.",
    "plot": "Draw the loss, or any other metric, of runs.",
    "completion": "Print a script that makes your shell complete commands, flags and their values.",
}
USAGE = "\n".join(
    [
        "usage: minillm COMMAND [OPTIONS]\n",
        "A Llama-style decoder in JAX that computes what its PyTorch originals compute.\n",
        *(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()),
        "\n`minillm COMMAND --help` explains each flag. `minillm --version` gives the version.",
        "Exit codes: 0 done, 1 a check failed, 2 bad input.",
    ]
)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def run(arguments: Sequence[str]) -> int:
    """The exit code."""
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs each error that it raises.
    code = _exit_code(arguments)
    try:
        sys.stdout.flush()
    except OSError as error:
        unwritten = _of_a_failure(error)
        return code or unwritten
    return code


def _exit_code(arguments: Sequence[str]) -> int:
    name, *rest = arguments or ["--help"]
    try:
        if name in ("-h", "--help"):
            print(USAGE)
        elif name == "--version":
            libraries = ", ".join(f"{x} {metadata.version(x)}" for x in ("jax", "flax", "optax"))
            print(f"minillm-jax {__version__} ({libraries})")
        else:
            known = ", ".join(COMMANDS)
            require(name in COMMANDS, f"There is no command {name!r}; choose {known}.")
            importlib.import_module(f"minillm_jax._cli.{name}").main(rest)
    except Exception as error:
        return _of_a_failure(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def _of_a_failure(error: Exception) -> int:
    if isinstance(error, CheckFailed):
        tell(str(error))
        return 1
    if isinstance(error, BrokenPipeError) and any(map(silence_if_closed, (sys.stdout, sys.stderr))):
        return 128 + signal.SIGPIPE  # Whoever was reading, such as `head`, has had enough.
    sentence, place = explained(error), users_line(error)
    if sentence is None and place is None:
        raise error
    if sentence is None:
        tell(f"error: Your code failed ({described(error)}).")
    else:
        tell(f"error: {sentence}" + (f" It came from {place}." if place else ""))
    return 2


def _unless_left_by_a_failed_save(unraisable: Any) -> None:
    """Writes that were under way report to an event loop that Orbax has closed."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def main() -> NoReturn:
    sys.unraisablehook = _unless_left_by_a_failed_save
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    if sys.argv[1:2] in (["convert"], ["prepare"], ["match"]):  # They remove unfinished files.
        for ending in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(ending) != signal.SIG_IGN:
                signal.signal(ending, lambda number, _: sys.exit(128 + number))
    if sys.argv[1:2] in (["generate"], ["chat"], ["eval"]):  # Tracing makes little garbage.
        gc.set_threshold(100_000)
    sys.exit(run(sys.argv[1:]))
