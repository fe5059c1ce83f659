import csv
import sys
from collections.abc import Sequence
from typing import Any

from minillm_jax._base.errors import printable, require
from minillm_jax._base.terminal import echo
from minillm_jax._cli._common import NO_HINTS, parse, use_compilation_cache
from minillm_jax._cli._models import open_model


def command(
    runs: tuple[str, ...],
    /,
    csv: bool = False,
    tasks: tuple[str, ...] = (),
    limit: int | None = None,
    module: str | None = None,
) -> None:
    """Print the settings in which runs differ, beside their costs, losses and scores.

    Args:
        runs: Run folders.
        csv: Print CSV, with a row for each run and every digit.
        tasks: Score each run's newest checkpoint on these tasks now, in place of logged scores.
        limit: Score only the first so many examples of each task.
        module: FILE.py:NAME, the module of those runs that trained one of their own.
    """
    from minillm_jax._inference.tasks import Tasks, as_metrics
    from minillm_jax._train.logs.comparison import OF_THE_SCORES, differing_settings, outcome
    from minillm_jax._train.logs.history import History

    require(runs, "Name at least one run folder.")
    require(tasks or (limit is None and not module), "--limit and --module need --tasks.")
    histories = list(map(History.of, runs))
    columns: list[dict[str, Any]] = [
        {"run": history.name} | settings | outcome(history)
        for history, settings in zip(histories, differing_settings(histories), strict=True)
    ]
    if tasks:
        use_compilation_cache()
        loaded = Tasks(tasks, limit)
        for history, column in zip(histories, columns, strict=True):
            for name in [x for x in column if x.startswith(("eval/", *OF_THE_SCORES))]:
                del column[name]
            own = module if history.record and history.record.module else None
            opened = open_model(history.name, NO_HINTS, "float32", own, on_each_device=True)
            column |= as_metrics(loaded.score(opened.harnessed()))
    names = _in_order(columns)
    (_print_csv if csv else _print_table)(names, [list(map(x.get, names)) for x in columns])


def _in_order(columns: Sequence[dict[str, Any]]) -> list[str]:
    """What only some runs have stands where it does in those."""
    names: list[str] = []
    for column in columns:
        at = 0
        for name in column:
            if name not in names:
                names.insert(at, name)
            at = names.index(name) + 1
    return names


def _print_table(names: list[str], columns: list[list[Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, str | None):
            return printable(value or "")
        return (
            f"{value:,}"
            if isinstance(value, int)
            else f"{value:.4g}"
            if value > 1e4
            else f"{value:.4f}"
        )

    cells = [list(map(cell, column)) for column in (names, *columns)]
    padded = [[x.ljust(max(map(len, column))) for x in column] for column in cells]
    echo(*("  ".join(line).rstrip() for line in zip(*padded, strict=True)))


def _print_csv(names: list[str], rows: list[list[Any]]) -> None:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run it as a formula.
        return "'" * (value[:1] in tuple("=+-@")) + printable(value)

    csv.writer(sys.stdout, lineterminator="\n").writerows(map(cell, row) for row in (names, *rows))


def main(arguments: Sequence[str]) -> None:
    parse(command, "compare", arguments)
