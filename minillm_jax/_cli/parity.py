import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from bridge._hints import Hints
from minillm_jax._base.errors import import_extra, printable, require
from minillm_jax._base.terminal import echo
from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, use_compilation_cache

if TYPE_CHECKING:
    from bridge._compare.report.findings import Place, Row
    from bridge._compare.report.report import Report
    from bridge._parity.named import GivenPort, Named

MOST_FAILED_ROWS = 6


OF_THE_SOURCE = ("revision", "layout", "ignore_keys", "rope_factor", "step", "base")


def command(
    source: str | None = None,
    /,
    against: str | None = None,
    torch_module: str | None = None,
    jax_module: str | None = None,
    inputs: str | None = None,
    mapping: str | None = None,
    randomize: bool = False,
    text: str | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    precision: Literal["float32", "mixed"] | None = None,
    rtol: float | None = None,
    gradients: bool = False,
    train_steps: int = 0,
    decode: str | None = None,
    tokenizer: str | None = None,
    all_rows: bool = False,
    json: bool = False,
    report: str | None = None,
    hints: HintFlags = NO_HINTS,
) -> None:
    """Run a checkpoint, or your own port, in JAX and in PyTorch, and say where they differ.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id. With
            --jax-module it is optional, and gives that module its weights.
        against: Run this other checkpoint on the PyTorch side.
        torch_module: FILE.py:NAME, your own PyTorch module, or a class or function that makes it.
        jax_module: FILE.py:NAME, your own port: an NNX or Equinox module, a function of the inputs
            or a pair (apply, params), or a class or function that makes one.
        inputs: FILE.py:NAME, or a .npy or .npz file, instead of random tokens.
        mapping: Give the port the module's weights first, by this mapping from `minillm match`.
        randomize: If the check passes, repeat it with random weights on both sides.
        text: Text to compare on, instead of random tokens.
        seq_len: Tokens to compare on. The model's context by default, up to 512.
        seed: Decides the random tokens.
        precision: float32 (the default), or mixed for bfloat16 under autocast.
        rtol: One relative tolerance in place of the measured ones. Skips their measurement.
        gradients: Compare every gradient too.
        train_steps: Compare this many steps of training too.
        decode: FILE.py:NAME, a pair of functions (new_cache, step). Compare their prefill and
            cached steps with the full pass: PyTorch's, or with --jax-module alone the port's own.
        tokenizer: A tokenizer for --text, if the checkpoint has none.
        all_rows: Print every block, not just the worst of each level and those that fail.
        json: Print one JSON object.
        report: Write a self-contained HTML page here.
    """
    import_extra("torch", "torch", "A parity check")
    from bridge._parity.check import parity
    from bridge._parity.named import Named
    from minillm_jax._train.cluster import require_one_host

    require(
        report is None or report.lower().endswith((".html", ".htm")), "--report must end in .html."
    )
    require(
        source or (jax_module and (torch_module or decode)),
        "Give a checkpoint, or both --jax-module and --torch-module.",
    )
    require(
        not (source and mapping), "--mapping gives the port its weights, so give no checkpoint."
    )
    require(seed >= 0, "--seed cannot be negative.")
    require_one_host("parity")
    use_compilation_cache()
    named = Named(
        seed, jax_module=jax_module, torch_module=torch_module, inputs=inputs, decode=decode
    )
    layout = None
    if jax_module and (torch_module or (decode and not against)):
        require(not (against or tokenizer), "--against and --tokenizer are for a checkpoint alone.")
        require(torch_module or not mapping, "--mapping needs the --torch-module to convert.")
        module = named.module() if torch_module else None
        port = _users_port(named, module, source, mapping, hints)
    else:
        assert source
        port, module, layout = _checkpoint(named, source, against, torch_module, tokenizer, hints)
    result = parity(
        port.model,
        module,
        named.inputs(),
        params=port.params,
        randomize=randomize,
        text=text,
        seq_len=seq_len,
        seed=seed,
        precision=precision,
        rtol=rtol,
        gradients=gradients,
        train_steps=train_steps,
        decode=named.objects.get("--decode"),
        layout=layout,
    )
    if report:
        result.save_html(report)
    if json:
        print(result.to_json())
    else:
        _print_table(result, all_rows)
    raise SystemExit(0 if result.ok else 1)


def _checkpoint(
    named: "Named",
    source: str,
    against: str | None,
    torch_module: str | None,
    tokenizer: str | None,
    hints: Hints,
) -> tuple["GivenPort", Any, Any]:
    """Both sides take their weights from a checkpoint. The third is a named layout."""
    from bridge._parity.modules import named_layout, reference_module, users_module
    from bridge._parity.named import GivenPort
    from bridge._read.load import checked_cast, open_checkpoint
    from bridge._write.save import with_tokenizer

    opened = other = open_checkpoint(source, hints)
    if against is not None:
        other = open_checkpoint(
            against,
            dataclasses.replace(hints, **dict.fromkeys(OF_THE_SOURCE)),
        )
    if torch_module:
        module = users_module(torch_module, named.objects["--torch-module"], other)
    else:
        module = reference_module(other)
    snapshot = checked_cast(with_tokenizer(opened.snapshot, tokenizer), "float32")
    if "--jax-module" not in named.objects:
        return GivenPort(snapshot.to_model()), module, named_layout(other, torch_module)
    return named.port_holding(snapshot, source), module, None


def _users_port(
    named: "Named", module: Any, source: str | None, mapping: str | None, hints: Hints
) -> "GivenPort":
    from bridge._match.mapping import load_mapping
    from bridge._parity import stored
    from bridge._read.load import open_snapshot

    if source and not stored.format_of(source):
        return named.port_holding(open_snapshot(source, hints, None), source)
    given = [name for name, value in vars(hints).items() if value is not None]
    require(not given, f"There is no checkpoint with a config for {', '.join(given)} to apply to.")
    port = named.port()
    if source:
        return port.holding(stored.load_weights(source, port.holder))
    return port.holding(load_mapping(mapping).to_jax(module, port.holder)) if mapping else port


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
            row.level,
            printable(row.name),
            *figures,
            floor,
            verdict,
            style=None if row.ok else "red",
        )
    echo(f"{'Flax' if report.by_names else 'JAX'} against {report.reference}")
    with (console := Console(markup=False, emoji=False, highlight=False)).capture() as drawn:
        console.print(table)
    print(drawn.get(), end="")  # On a closed pipe, rich would exit by itself.
    if hidden := len(report.rows) - len(rows):
        echo(f"({hidden} more rows: --all-rows prints them.)")
    if figures_of_logits := report.logits:
        print(
            "Logits: largest difference {largest_difference:.1e}, KL {kl:.1e}, "
            "top-1 agreement {top1_agreement:.1%}.".format(**figures_of_logits)
        )
    _print_neighbourhood(report.neighbourhood)
    echo(*report.notes, report.finding)


def _print_neighbourhood(places: "list[Place]") -> None:
    width = max((len(place.value) for place in places), default=0)
    for side, alike in itertools.groupby(places, lambda place: place.side):
        echo(f"\nIn {side}:")
        for (source, code), on_a_line in itertools.groupby(
            alike, lambda one: (one.source, one.code)
        ):
            echo(f"  {source or 'the inputs'}  {code}".rstrip())
            for place in on_a_line:
                mark = ">" if place.state == "parts here" else " "
                echo(f"  {mark} {place.state:<11}  {place.value:<{width}}  {place.path}".rstrip())
    if places:
        print()


def _telling_rows(rows: "list[Row]") -> "list[Row]":
    """Each level's first few rows that fail, or else the one nearest to failing."""
    telling = []
    for level in dict.fromkeys(row.level for row in rows):
        alike = [row for row in rows if row.level == level]
        failed = list(itertools.islice((row for row in alike if not row.ok), MOST_FAILED_ROWS))
        telling += failed or [max(alike, key=lambda row: row.error and row.error / row.tolerance)]
    return telling


def main(arguments: Sequence[str]) -> None:
    parse(command, "parity", arguments)
