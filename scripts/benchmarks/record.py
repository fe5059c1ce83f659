"""Puts what a benchmark prints into the performance page, and its headline into the README."""

import contextlib
import io
import re
from collections.abc import Callable
from pathlib import Path

from scripts.benchmarks import deadline

ROOT = Path(__file__).parents[2]
PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
HEADLINES = {
    "cpu train-12m": "training `minillm-12m` in float32",
    "cpu train-bfloat16": "training `minillm-12m` in mixed precision",
    "cpu train-pico": "training `pico-tiny` on 2,048 tokens",
    "cpu decode-135m": "decoding SmolLM2-135M in float32",
    "cpu decode-bfloat16": "decoding SmolLM2-135M in bfloat16",
    "cpu decode-135m-batch": "decoding 8 sequences at once",
}


def record(name: str, benchmark: Callable[[], None]) -> None:
    """`name` is that of a block of the page. A benchmark that has none is only printed."""
    try:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            benchmark()
    finally:
        print(printed.getvalue(), end="", flush=True)
    if deadline.has_passed():  # It has fewer rounds than the page says.
        return
    page = _with_block(PAGE.read_text(encoding="utf-8"), name, printed.getvalue())
    PAGE.write_text(page, encoding="utf-8")
    README.write_text(readme_for(page), encoding="utf-8")


def readme_for(page: str) -> str:
    rows = ["| work | the fastest other program | our ratio |", "|---|---|---|"]
    for name, work in HEADLINES.items():
        block = _block(name).search(page)
        if found := block and re.search(r"fastest peer \((.*)\): (\S+)", block[0]):
            rows.append(f"| {work} | {found[1]} | {found[2]} |")
    return _with_block(README.read_text(encoding="utf-8"), "headlines", "\n".join(rows))


def _block(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?s)<!-- {re.escape(name)} -->\n.*?<!-- end -->")


def _with_block(text: str, name: str, content: str) -> str:
    return _block(name).sub(lambda _: f"<!-- {name} -->\n\n{content.strip()}\n\n<!-- end -->", text)
