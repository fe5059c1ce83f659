"""From a draft to a store: what is held out goes to the end, and everything gets its checksum."""

import dataclasses
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from minillm_jax._data.read.files import digest
from minillm_jax._data.read.records import MASKED, Kind
from minillm_jax._data.store.draft import Draft
from minillm_jax._data.store.integrity import block_checksums
from minillm_jax._data.store.store import (
    ANSWERS,
    CHECKED,
    CHECKSUMS,
    FORMAT_VERSION,
    HEADER,
    INDEX,
    MASK,
    TOKENS,
    Header,
    deciding_files,
)
from minillm_jax._io.paths import to_json

Stretch = tuple[int, int]
"""The first entry, and the one after the last."""

FEW = 10
AT_ONCE = 2**20


def finish(
    draft: Draft, folder: Path, fractions: Sequence[float], kind: Kind, **facts: Any
) -> None:
    """`fractions` has the share to hold out of each part. `facts` are the header's other fields."""
    done, index = draft.progress, np.memmap(draft.folder / INDEX, "(2,)<i8", "r")
    counts = [done.part_entries.get(part, 0) for part in range(len(fractions))]
    train, held_out = _divided(index[:, 0], counts, fractions)
    kind = "examples" if done.masks_a_target and kind == "rows" else kind
    widths = {TOKENS: np.dtype(facts["dtype"]).itemsize, MASK: 1, ANSWERS: 4}
    stretches = [stretch for stretch in train + held_out if stretch[0] < stretch[1]]
    for name in CHECKED:
        source, target = draft.folder / name, folder / name
        if name in (MASK, ANSWERS) and kind not in MASKED:
            target.touch()
        elif stretches == sorted(stretches):
            _link(source, target)
        elif name == INDEX:
            _write_index(index, stretches, target)
        else:
            places = stretches if name == ANSWERS else [index[list(x), 0] for x in stretches]
            _copy(source, widths[name] * np.array(places), target)
    train_tokens = sum(int(index[last, 0] - index[first, 0]) for first, last in train)
    found = digest(folder / name for name in deciding_files(kind))
    header = Header(
        kind=kind,
        tokens=done.tokens,
        entries=sum(counts),
        train_entries=sum(last - first for first, last in train),
        largest_id=done.largest_id,
        fingerprint=f"{found[:32]}-{train_tokens}",
        shortest=done.shortest,
        longest=done.longest,
        **facts,
    )
    checksums = [
        np.array([header.checksum()]),
        *(block_checksums(folder / name) for name in CHECKED),
    ]
    (folder / CHECKSUMS).write_bytes(np.concatenate(checksums).astype("<u4").tobytes())
    record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(header)}
    (folder / HEADER).write_bytes(to_json(record))


def _divided(
    starts: Int[np.ndarray, " entries+1"], counts: Sequence[int], fractions: Sequence[float]
) -> tuple[list[Stretch], list[Stretch]]:
    """The end of each part is held out: at least one entry, and never all.

    Many short parts would then lose far more than their share. So those give only what is due.
    """
    train, held_out, first, due = [], [], 0, 0.0
    for count, fraction in zip(counts, fractions, strict=True):
        last, tokens = first + count, int(starts[first + count] - starts[first])
        if fraction in (0, 1):
            middle = first if fraction else last
        elif count >= FEW or (count > 1 and len(counts) <= FEW):
            kept = starts[first] + math.floor(tokens * (1 - fraction))
            middle = first + max(1, int(np.searchsorted(starts[first + 1 : last], kept, "right")))
        else:
            due += fraction * tokens
            middle = first + int(np.searchsorted(starts[first:last], starts[last] - due))
            due -= starts[last] - starts[middle]
        train.append((first, middle))
        held_out.append((middle, first := last))
    if first > 1 and any(0 < x < 1 for x in fractions) and all(a == b for a, b in held_out):
        return [(0, first - 1)], [(first - 1, first)]
    return train, held_out


def _link(source: Path, target: Path) -> None:
    """So that the draft stays whole until the store is in place, and takes no room twice."""
    try:
        os.link(source, target)
    except OSError:  # Another disk, or one without links.
        shutil.copyfile(source, target)


def _copy(source: Path, stretches: Int[np.ndarray, "stretches 2"], target: Path) -> None:
    with source.open("rb") as old, target.open("wb") as new:
        for start, end in stretches.tolist():
            old.seek(start)
            new.writelines(old.read(min(AT_ONCE, end - at)) for at in range(start, end, AT_ONCE))


def _write_index(index: np.ndarray, stretches: Sequence[Stretch], target: Path) -> None:
    totals = np.zeros(2, "<i8")
    with target.open("wb") as file:
        file.write(totals.tobytes())
        for first, last in stretches:
            for at in range(first + 1, last + 1, AT_ONCE):
                file.write((index[at : last + 1][:AT_ONCE] - index[first] + totals).tobytes())
            totals = totals + index[last] - index[first]
