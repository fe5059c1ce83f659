import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, use_compilation_cache
from minillm_jax._errors import import_extra, require

if TYPE_CHECKING:
    from bridge._parity.findings import Row
    from bridge._parity.report import Report

MOST_FAILED_ROWS = 6


def command(
    source: str,
    /,
    against: str | None = None,
    torch_module: str | None = None,
    text: str | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    precision: Literal["float32", "mixed"] | None = None,
    rtol: float | None = None,
    gradients: bool = False,
    train_steps: int = 0,
    tokenizer: str | None = None,
    all_rows: bool = False,
    json: bool = False,
    report: str | None = None,
    hints: HintFlags = NO_HINTS,
) -> None:
    """Run a checkpoint in Flax and in PyTorch, and name the first layer that differs.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        against: Run this other checkpoint on the PyTorch side.
        torch_module: FILE.py:NAME, your own PyTorch module, or a class or function that makes it.
        text: Text to compare on, instead of random tokens.
        seq_len: Tokens to compare on. The model's context by default, up to 512.
        seed: Decides the random tokens.
        precision: float32 (the default), or mixed for bfloat16 under autocast.
        rtol: One relative tolerance in place of the measured ones. Skips the float64 evaluation.
        gradients: Compare every gradient too.
        train_steps: Compare this many AdamW steps too.
        tokenizer: A tokenizer for --text, if the checkpoint has none.
        all_rows: Print every block, not just the worst of each level and those that fail.
        json: Print one JSON object.
        report: Write a self-contained HTML page here.
    """
    import_extra("torch", "torch", "A parity check")
    from bridge._load import checked_cast, open_checkpoint
    from bridge._parity.check import parity
    from bridge._parity.modules import reference_module, users_module
    from bridge._save import with_tokenizer

    require(
        report is None or report.lower().endswith((".html", ".htm")), "--report must end in .html."
    )
    use_compilation_cache()
    opened = open_checkpoint(source, hints)
    other = (
        opened
        if against is None
        else open_checkpoint(against, dataclasses.replace(hints, revision=None))
    )
    module = users_module(torch_module, other) if torch_module else reference_module(other)
    model = checked_cast(with_tokenizer(opened.snapshot, tokenizer), "float32").to_model()
    result = parity(
        *(model, module),
        text=text,
        seq_len=seq_len,
        seed=seed,
        precision=precision,
        rtol=rtol,
        gradients=gradients,
        train_steps=train_steps,
    )
    if json:
        print(result.to_json())
    else:
        _print_table(result, all_rows)
    if report:
        result.save_html(report)
    raise SystemExit(0 if result.ok else 1)


def _print_table(report: "Report", all_rows: bool) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (
        Column(title, justify="right", no_wrap=True) for title in ("error", "allowed", "floor")
    )
    table = Table(
        Column("level", no_wrap=True),
        Column("what", overflow="fold"),
        *numbers,
        "",
        box=None,
        pad_edge=False,
    )
    rows = report.rows if all_rows else _telling_rows(report.rows)
    for row in rows:
        floors = [floor for floor in (row.flax_floor, row.torch_floor) if floor is not None]
        figures = (f"{x:.1e}" if x else "0" for x in (row.error, row.tolerance))
        floor, verdict = f"{min(floors):.1e}" if floors else "", "ok" if row.ok else "DIFFERS"
        table.add_row(
            row.level, row.name, *figures, floor, verdict, style=None if row.ok else "red"
        )
    print(f"Flax against {report.reference}")
    Console(markup=False, emoji=False, highlight=False).print(table)
    if hidden := len(report.rows) - len(rows):
        print(f"({hidden} more rows: --all-rows prints them.)")
    if figures_of_logits := report.logits:
        print(
            "Logits: largest difference {largest_difference:.1e}, KL {kl:.1e}, "
            "top-1 agreement {top1_agreement:.1%}.".format(**figures_of_logits)
        )
    print(*report.notes, report.finding, sep="\n")


def _telling_rows(rows: "list[Row]") -> "list[Row]":
    """Of each level, the first few that fail, or else the one nearest to failing."""
    telling = []
    for level in dict.fromkeys(row.level for row in rows):
        alike = [row for row in rows if row.level == level]
        failed = list(itertools.islice((row for row in alike if not row.ok), MOST_FAILED_ROWS))
        telling += failed or [max(alike, key=lambda row: row.error and row.error / row.tolerance)]
    return telling


def main(arguments: Sequence[str]) -> None:
    parse(command, "parity", arguments)
