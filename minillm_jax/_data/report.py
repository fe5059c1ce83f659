"""What was read, skipped and left unused on the way from files to tokens."""

from collections import Counter
from dataclasses import dataclass, field

from minillm_jax._base.errors import log, some_of

MOST_NAMES = 200  # Of fields, notices or characters, so that odd data cannot fill the memory.

HIDDEN, METADATA, OURS = "hidden", "a data set's metadata", "a store or a run"
ROUTINE = (HIDDEN, METADATA, OURS)
"""Reasons to skip a file that call for no notice."""


@dataclass
class Report:
    counts: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """The files that were not read, by the reason."""
    other_fields: list[str] = field(default_factory=list)
    """The fields that change nothing, such as an id or a URL."""
    notices: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each, how many records it is about, and where the first stands."""
    unencodable: dict[str, int] = field(default_factory=dict)

    def count(self, what: str, amount: int = 1) -> None:
        self.counts[what] = self.counts.get(what, 0) + amount

    def skip(self, file: str, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(file)

    def pass_over(self, name: str) -> None:
        if name not in self.other_fields and len(self.other_fields) < MOST_NAMES:
            self.other_fields.append(name)

    def note(self, sentence: str, where: str, records: int = 1) -> None:
        if sentence in self.notices or len(self.notices) < MOST_NAMES:
            before, first = self.notices.get(sentence, (0, where))
            self.notices[sentence] = (before + records, first)

    def lose(self, texts: dict[str, int]) -> None:
        for text, times in texts.items():
            known = text in self.unencodable or len(self.unencodable) < MOST_NAMES
            name = text[:20] if known else ""
            self.unencodable[name] = self.unencodable.get(name, 0) + times

    def add(self, other: "Report") -> None:
        for what, amount in other.counts.items():
            self.count(what, amount)
        for reason, files in other.skipped.items():
            self.skipped[reason] = list(dict.fromkeys(self.skipped.get(reason, []) + files))
        for name in other.other_fields:
            self.pass_over(name)
        for sentence, (records, where) in other.notices.items():
            self.note(sentence, where, records)
        self.lose(other.unencodable)

    def facts(self) -> dict[str, int | str]:
        facts: dict[str, int | str] = dict(self.counts)
        for reason, files in self.skipped.items():
            facts[f"skipped ({reason})"] = some_of(files)
        others = [name or "(unnamed)" for name in self.other_fields]
        return facts | ({"other_fields": some_of(others)} if others else {})

    def announce(self) -> None:
        for reason, files in self.skipped.items():
            if reason not in ROUTINE:
                log.warning("Skipped (%s): %s.", reason, some_of(files))
        for sentence, (records, where) in self.notices.items():
            place = f"{records:,} records, the first at {where}" if records > 1 else where
            log.warning("%s (%s)", sentence, place)
        if self.unencodable:
            log.warning("%s", cannot_encode(self.unencodable))


def cannot_encode(texts: dict[str, int]) -> str:
    named = [f"{text!r} x {times:,}" for text, times in Counter(texts).most_common() if text]
    return (
        f"The tokenizer cannot encode {sum(texts.values()):,} characters or words, and drops them "
        f"or gives its unknown token: {some_of(named)}."
    )
