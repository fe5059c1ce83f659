"""The names of a record's fields, and the one rule for them: each is used, or is named."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.report import Report

MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask", "label_mask", "mask")
FIELDS = (
    *("text", "input_ids", "attention_mask", "labels", *MASKS, "prompt", "completion"),
    *("messages", "conversations", "instruction", "input", "output", "history", "system"),
    *("tools", "documents", "chat_template_kwargs", "chosen", "rejected"),
)
MOST_LITERALS = 2**20
OF_A_TURN = ("role", "content", "weight")

# Beside a text or ids, most fields describe it. These would say more of what to learn.
TELLING = re.compile(
    r"mask|weight|label|loss|^(train|split|subset|skip|exclude|ignore)|system|prompt|completion|"
    r"messages|conversation|instruction|^(input|output|target|question|answer|response|context|"
    r"title|summary|prefix|suffix|chosen|rejected|reasoning|tool|image|audio|video)s?$|input_ids|"
    r"position_ids|seq_lengths|segment|token_type",
    re.IGNORECASE,
)
# In an example, any field may be part of it, but for these.
DESCRIPTIVE = re.compile(
    r"(|.*[_.])(id|ids|idx|index|uid|uuid|hash|url|uri|source|src|origin|dataset|domain|category|"
    r"topic|tags?|type|lang|language|license|author|model|date|time|timestamp|created|at|"
    r"meta|metadata|score|rating|difficulty|length|len|count|tokens|version|status)|"
    r"parallel_tool_calls|__.*__|unnamed: \d+|",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Columns:
    """Where the data keeps a field under another name."""

    theirs: tuple[tuple[str, str], ...] = ()
    """Pairs of our name and the data's."""
    text_only: str | None = None
    """Every record is the document in this column, whatever else it has."""

    @classmethod
    def parse(cls, pairs: Sequence[str], text_column: str | None) -> "Columns":
        require(not (pairs and text_column), "Give --text-column or --columns, not both.")
        theirs: dict[str, str] = {}
        for pair in pairs:
            ours, _, column = pair.partition("=")
            require(
                column and ours in (*FIELDS, *OF_A_TURN),
                f"--columns takes FIELD=COLUMN, such as prompt=question, not {pair!r}. The fields "
                f"are {', '.join((*FIELDS, *OF_A_TURN))}.",
            )
            require(ours not in theirs, f"--columns names {ours} twice; keep one.")
            theirs[ours] = column
        return cls(tuple(theirs.items()), text_column)

    def renamed(
        self, fields: dict[str, Any], names: Sequence[str], report: Report
    ) -> tuple[dict[str, Any], set[str]]:
        """The fields under our names, and those of `names` that were mapped."""
        moves = {ours: x for ours, x in self.theirs if ours in names and x in fields}
        if not moves:
            return fields, set()
        for ours, column in moves.items():
            report.count(f"{column} as {ours}")
        kept = {
            f"{name} (displaced)" if name in moves else name: value
            for name, value in fields.items()
            if name not in moves.values()
        }
        return kept | {ours: fields[column] for ours, column in moves.items()}, set(moves)

    def require_used(self, report: Report, where: str) -> None:
        """A mistyped name would leave another field to be learnt."""
        for ours, column in self.theirs:
            require(
                f"{column} as {ours}" in report.counts,
                f"--columns names {column!r}, which no record of {where} has; check its spelling.",
            )


def account_for(
    unused: dict[str, Any], where: str, report: Report, example: Iterable[str] | None = None
) -> None:
    """`example` has the texts of one. A field that only repeats one of them loses nothing."""
    texts = None if example is None else list(example)
    for name, value in unused.items():
        if is_empty(value):
            continue
        describes = DESCRIPTIVE.fullmatch(name) and not (name.endswith("_ids") and _has_ids(value))
        matters = not describes and (TELLING.search(name) if texts is None else value not in texts)
        if matters and not (name in ("split", "subset") and value == "train"):
            report.note(f"The field {name!r:.60} is not used; see --columns.", where)
        else:
            report.pass_over(name)


def _has_ids(value: Any) -> bool:
    return isinstance(value, list) and any(value)


def is_empty(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # pandas's mark of a missing value.
    return value is None or is_nan or (isinstance(value, str | list | dict) and not value)


def as_text(value: object, field: str) -> str:
    if type(value) is int and field in ("completion", "output"):  # As a CSV file would spell it.
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{field} is {value!r:.40}, not a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{field} holds half of a surrogate pair, which is not text.") from None
    return value


def structured(value: Any, field: str) -> Any:
    """A table's cell, and many a data set, keeps a list or an object as a string."""
    if not isinstance(value, str):
        return value
    # pandas writes the second, whose parser takes hundreds of bytes for each value.
    for parse in (json.loads, ast.literal_eval)[: 1 + (value.count(",") < MOST_LITERALS)]:
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, TypeError, MemoryError):
            return parse(value)
    remedy = "; a list that was printed into a CSV cell may be cut short, so save as JSON Lines"
    raise InputError(
        f"{field} is the string {value!r:.40}, which is not JSON{remedy * value.startswith('[')}."
    )


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
